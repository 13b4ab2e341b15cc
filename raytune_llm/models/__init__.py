"""Finding, loading and saving models, and running them on micro-batches."""
