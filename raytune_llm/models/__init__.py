"""Loading and saving models, and running them on flat batches."""
