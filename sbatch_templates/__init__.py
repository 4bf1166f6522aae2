"""Jinja templates of the submitted scripts."""
