"""Reading the manual's fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def fenced(page):
    """Each block's language and text, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_lines(block):
    """A command goes on after a backslash, and inside single quotes."""
    return re.findall(r"(?:#.*|'[^']*'|.)+", block.replace("\\\n", " "))
