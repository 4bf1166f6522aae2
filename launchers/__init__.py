"""The command line, and the local and Slurm chains."""
