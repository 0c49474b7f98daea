"""A model on a test set: which attacks to run, and the store of their verdicts."""
