"""The ExGrad step. Pure: no Flax and no files."""
