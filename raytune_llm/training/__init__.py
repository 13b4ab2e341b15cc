"""The learner, the training loop and the offline stages, with checkpoints and the run folder."""
