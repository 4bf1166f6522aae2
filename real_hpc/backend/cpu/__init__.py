"""Kernels and settings for CPU ranks."""
