"""Starts ranks, watches them, and stops them when one fails or time runs out."""
