"""What the benchmarks share: timing, our step on random images, and the same step in PyTorch."""
