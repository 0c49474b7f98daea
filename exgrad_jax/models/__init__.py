"""Flax networks that normalise their own input, and their export to PyTorch."""
