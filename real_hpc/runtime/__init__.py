"""The master, the workers and their checkpoints."""
