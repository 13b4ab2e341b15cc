"""Benchmarks, scores of generated text, and comparisons of models."""
