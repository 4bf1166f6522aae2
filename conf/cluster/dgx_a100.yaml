# Figures from NVIDIA's data sheets for the A100 SXM 80 GB and its DGX system.
defaults:
  - slurm

device_memory_gb: 79.1 # what CUDA reports of the 80 GB
hardware:
  name: A100 SXM 80 GB
  tflops: 312
  memory_gb_per_s: 2039
  link_gb_per_s: 300
  network_gb_per_s: 25
  host_gb_per_s: 25
  host_memory_gb: 1900 # what the operating system leaves of the 2 TB
profile:
  cpus_per_task: 8
execute:
  cpus_per_task: 8
  memory_gb: 0 # all of the node's memory
