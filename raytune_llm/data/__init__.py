"""Sources give rows, rows become conversations, and those become token groups."""
