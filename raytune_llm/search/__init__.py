"""The parts of a sweep that need no Ray: search space, metric, sampler, state and results."""
