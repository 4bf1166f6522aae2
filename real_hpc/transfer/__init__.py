"""Moves parameters and data between layouts, and to host memory."""
