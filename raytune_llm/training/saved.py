"""What a stored checkpoint says of itself, and whether it is whole. No tensor is read here."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raytune_llm.errors import UserError, some_of
from raytune_llm.models.origin import versioned
from raytune_llm.storage.location import Location

STATE_FILE = "state.json"  # written last, with the size of every other file


class Damaged(UserError):
    pass


@dataclass(frozen=True)
class Saved:
    location: Location
    step: int
    run: dict[str, Any]  # the run.json of the run that wrote it

    @classmethod
    def open(cls, location: Location) -> "Saved":
        try:
            state = json.loads((location / STATE_FILE).read())
        except ValueError:
            raise Damaged(f"{location} is not whole: {STATE_FILE} is missing or cut.") from None
        if not (isinstance(state, dict) and "format_version" in state):
            raise Damaged(f"{location} was not written by raytune-llm.")
        versioned(state, location / STATE_FILE)
        sizes = {name: stamp.size for name, stamp in location.files().items()}
        changed = (name for name, size in state["files"].items() if sizes.get(name) != size)
        if cut := [name for name in changed if not _may_be_edited(location, name)]:
            raise Damaged(f"{location} is not whole: {some_of(cut)} is missing or cut.")
        return cls(location, state["step"], state["run"])

    def is_of(self, run_id: str | None, step: int) -> bool:
        return (self.run["run_id"], self.step) == (run_id, step)


def _may_be_edited(checkpoint: Location, name: str) -> bool:
    """People change the card, the template and the configs. A resume reads none of them."""
    if name.endswith(".json"):
        with suppress(ValueError):
            return isinstance(json.loads((checkpoint / name).read()), dict)
    return name.endswith(".md") or (name.endswith(".jinja") and (checkpoint / name).exists())


def is_whole(location: Location) -> bool:
    try:
        return bool(Saved.open(location))
    except Damaged:
        return False
