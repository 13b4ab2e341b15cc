"""Folders on a disk or behind a URI, and getting their files to the node that needs them."""
