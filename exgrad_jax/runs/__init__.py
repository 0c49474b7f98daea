"""A run on disk: its config, record, folder, checkpoints and metrics. Nothing here trains or attacks."""
