# A site that hands out whole nodes by constraint. No job may name a partition or ask for memory.
defaults:
  - slurm

devices_per_node: 4
constraint: gpu
gpu_request: gpus-per-node
time_minutes: "12:00:00"
directives:
  mem: null
  exclusive: true
search:
  constraint: cpu
