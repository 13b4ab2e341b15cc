"""A sweep without Ray: its space, its metric, which point comes next, and what it leaves."""
