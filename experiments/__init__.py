"""Presets, the paper's studies and benchmarks. They run from a checkout and are not installed."""
