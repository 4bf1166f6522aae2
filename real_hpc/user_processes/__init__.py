"""Runs users' functions in processes of their own, where a hang or a crash cannot harm a rank."""
