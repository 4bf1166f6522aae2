"""Turns files of any supported kind into plain rows."""
