"""Rows, to conversations, to groups of token ids."""
