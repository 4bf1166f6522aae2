"""Checks and fetches on the login node, before anything is queued."""
