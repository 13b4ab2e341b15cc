"""Models that are known by name, with their id on each hub."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    hf: str
    ms: str  # empty if ModelScope lacks it
    template: str  # for a chat model whose tokenizer may have none
    lora_target: str  # separated by spaces


@cache
def entries() -> list[Entry]:
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        return [Entry(**row) for row in csv.DictReader(file)]


def look_up(name: str) -> Entry | None:
    """By its name or by either id, in any case."""
    return next(
        (e for e in entries() if name.lower() in map(str.lower, (e.name, e.hf, e.ms))), None
    )
