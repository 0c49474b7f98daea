"""Sources of images, their splits, augmentation and batching."""
