"""Rewards that are not one of our sharded models: Python functions and classifiers."""
