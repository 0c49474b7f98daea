"""Attacks on a function of images. Pure: no Flax and no files."""
