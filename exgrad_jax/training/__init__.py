"""The trainer: setting a run up, the step, and the loop over epochs."""
