"""The losses: pure functions of a model's per-token outputs."""
