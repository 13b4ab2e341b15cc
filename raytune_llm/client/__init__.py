"""The parts of `TrainingClient` that need no Ray: its checks, and a worker's side of its calls."""
