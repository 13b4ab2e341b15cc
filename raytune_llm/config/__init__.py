"""Typed settings, and reading them from files, flags and Python."""
