"""Renders sbatch scripts, submits them, and asks Slurm about jobs."""
