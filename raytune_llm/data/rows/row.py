"""A row's cells, found by the field that they hold."""

import shlex
from typing import Any

from raytune_llm.data.groups import Message, Notes
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.rows.columns import Columns, listed, plain_name
from raytune_llm.data.rows.images import without_inline_images
from raytune_llm.data.rows.turns import TurnReader
from raytune_llm.data.rows.values import is_blank, parse_json
from raytune_llm.errors import BadRow

_PROMPT_FIELDS = ("messages", "prompt", "query", "instances", "history", "system", "tools")


class Row:
    """A row's fields by name. It remembers which were read, so that the rest can be reported."""

    def __init__(self, text: str, columns: Columns, access: ImageAccess | None = None) -> None:
        self.cells = parse_json(text, "the row")
        if not isinstance(self.cells, dict):
            raise BadRow("not an object", "a row must be a JSON object")
        self._values = self.cells | columns.nested(self.cells)
        # Tables that were merged have each other's columns, as nulls or as an empty `images`.
        names = (n for n, v in self._values.items() if (v if n == "images" else v is not None))
        filled = columns.find(tuple(names))
        every = columns.find(tuple(self._values))
        nulls = {f: name for f, name in every.items() if name not in filled.values()}
        self._columns = nulls | filled
        self.is_named = columns.is_named
        self._read: set[str] = set()
        self.access = access or ImageAccess()
        self.turns = TurnReader(dict(columns.tags), self.access, has_listed_images=True)
        self.has_images = False
        self.shape = ""
        self.notes: Notes = {}

    def column(self, field: str) -> str:
        return self._columns.get(field, field)

    def peek(self, field: str) -> Any:
        """A field's value, without marking it as read."""
        return self._values[self._columns[field]] if field in self._columns else None

    def has(self, field: str) -> bool:
        return not is_blank(self.peek(field))

    def take(self, field: str) -> Any:
        """A field's value, which is marked as read."""
        if field in self._columns:
            self._read.add(field)
        return self.peek(field)

    def ignore(self, field: str) -> None:
        self._columns.pop(field, None)

    def take_turns(self, field: str, role: str) -> list[Message]:
        return self.turns.read(self.take(field), self.column(field), role)

    def take_column(self, name: str) -> Any:
        """Like `take`, for a column that is not one of the known fields."""
        self._columns[name] = name
        return self.take(name)

    def flags_for(self, *fields: str) -> str:
        """The flags that would give the likeliest unknown columns to those fields, if missing."""
        missing, unknown = [field for field in fields if field not in self._columns], self._unknown
        # Ids and tags are shorter than what is to be trained, and labels are shorter still.
        by_size = sorted(unknown, key=lambda name: len(str(self.cells[name])))
        likeliest = by_size[:1] if missing == ["kto_tag"] else by_size[-len(missing) :]
        pairs = zip(missing, sorted(likeliest, key=unknown.index), strict=False)
        return " ".join(f"--columns.{field} {shlex.quote(name[:40])}" for field, name in pairs)

    def suggest(self, *fields: str) -> str:
        """The end of an error, suggesting columns for missing fields. Empty if none fits."""
        flags = self.flags_for(*fields)
        return flags and f"; or, if it is in {listed(self._unknown)}, name it, as in {flags}"

    @property
    def _unknown(self) -> list[str]:
        unread = {"context", "question"} - self._read  # alone, they make no prompt
        known = {name for field, name in self._columns.items() if field not in unread}
        return [name for name in self.cells if name not in known]

    @property
    def names(self) -> list[str]:
        return list(self._values)

    @property
    def unread(self) -> list[str]:
        read = {self.column(field) for field in self._read}
        parents = {name.partition(".")[0] for name in read if name not in self.cells}
        return [name for name in self.cells if name not in read and plain_name(name) not in parents]

    @property
    def extras(self) -> dict[str, Any]:
        """Every column that is not part of the prompt, a reference answer included."""
        asking = {self.column(field) for field in self._read.intersection(_PROMPT_FIELDS)}
        extras = {name.strip(): cell for name, cell in self._values.items() if name not in asking}
        if self.has_images:  # they are in the messages
            extras.pop(self.column("images").strip(), None)
            for side in {self.column("chosen"), self.column("rejected")} & extras.keys():
                extras[side] = without_inline_images(extras[side])
        if "solution" in self._columns:  # under both of the names that rewards take it by
            extras |= dict.fromkeys(("solution", "ground_truth"), self.peek("solution"))
        return extras
