"""Tools and live environments, and the processes in which episodes run the user's code."""
