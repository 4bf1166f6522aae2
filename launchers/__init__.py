"""The command line, and the code that starts a run's stages on this machine or on Slurm."""
