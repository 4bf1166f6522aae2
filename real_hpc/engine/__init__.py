"""Inference and training on one layout."""
