"""The run folder: its files, its checkpoints, and the migration of older formats."""
