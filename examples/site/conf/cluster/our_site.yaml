# A site's cluster: real-hpc run --config-dir examples/site/conf cluster=our_site ...
defaults:
  - slurm

partition: gpu
cpu_partition: cpu
devices_per_node: 4
time_minutes: 720
environment:
  NCCL_DEBUG: WARN
site:
  modules: [cuda, python]
  image: /shared/images/real-hpc.sif
  binds: [/shared]
