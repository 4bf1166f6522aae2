"""The three stages. Each is `python -m real_hpc.jobs.<stage> RUN_DIR`."""
