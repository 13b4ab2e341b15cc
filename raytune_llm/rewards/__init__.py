"""Scoring completions: reward models, and reward functions that run in subprocesses."""
