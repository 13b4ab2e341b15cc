"""The one loop, with its feeds, engines, checkpoints and reports."""
