"""What a run will need in memory, worked out from the model's config. It imports no torch."""
