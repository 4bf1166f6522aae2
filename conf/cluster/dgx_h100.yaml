# Figures from NVIDIA's data sheets for the H100 SXM 80 GB and its DGX system.
defaults:
  - slurm

device_memory_gb: 79.1 # what CUDA reports of the 80 GB
hardware:
  name: H100 SXM 80 GB
  tflops: 989
  memory_gb_per_s: 3350
  link_gb_per_s: 450
  network_gb_per_s: 50
  host_gb_per_s: 50
  host_memory_gb: 1900 # what the operating system leaves of the 2 TB
profile:
  cpus_per_task: 8
execute:
  cpus_per_task: 8
  memory_gb: 0 # all of the node's memory
