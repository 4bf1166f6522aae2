"""All that differs between CPU and CUDA."""
