"""Turns users' files into packed batches."""
