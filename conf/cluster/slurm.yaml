launcher: slurm
device: cuda
devices_per_node: 8
