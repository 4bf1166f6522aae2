"""Meshes, plans, their cost and memory, and the search. Imports no torch."""
