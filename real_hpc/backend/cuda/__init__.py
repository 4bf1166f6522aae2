"""Kernels and settings for CUDA ranks."""
