"""From a dataset's name to its rows, as text."""
