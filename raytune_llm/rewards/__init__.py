"""Scoring answers: reward models, and functions that run in processes of their own."""
