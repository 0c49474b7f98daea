"""The trainer, its run folder, and the evaluation of a run."""
