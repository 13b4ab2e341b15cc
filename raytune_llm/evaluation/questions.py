"""A multiple-choice question, and reading one from a row."""

import json
from collections.abc import Iterable
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.columns import Columns, plain_name
from raytune_llm.data.rows.values import parse_json
from raytune_llm.data.sources.source import RawRow
from raytune_llm.errors import UserError

COLUMNS = Columns(names=tuple((name, name) for name in ("a", "b", "choices", "options")))


class Question(NamedTuple):
    text: str
    options: list[str]
    answer: str | None  # a letter

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.options)]


class Labelled(NamedTuple):
    question: Question
    place: str
    subject: str  # empty unless the row names it
    category: str


def read_questions(rows: Iterable[RawRow]) -> list[Labelled]:
    """A bad row is refused: to leave it out would change the score."""
    found = []
    for row in rows:
        try:
            found.append(_read(row))
        except BadRow as error:
            raise UserError(f"{row.place}: {error.detail}.") from None
    return found


def _read(row: RawRow) -> Labelled:
    if row.fault:
        raise BadRow("bad question", row.fault)
    if not isinstance(cells := parse_json(row.text, "the row"), dict):
        raise BadRow("bad question", "a row must be a JSON object")
    cells = {plain_name(name): cell for name, cell in cells.items() if cell is not None}
    if not (text := _text(cells.get("question"))).strip():
        raise BadRow("bad question", f"it has no `question`; its columns are {', '.join(cells)}")
    options = _options(cells)
    question = Question(text, options, _letter(cells.get("answer"), options))
    subject, category = (_text(cells.get(name)).strip() for name in ("subject", "category"))
    return Labelled(question, row.place, subject, category)


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)


def _options(cells: dict[str, Any]) -> list[str]:
    listed = cells.get("choices", cells.get("options"))
    if listed is None:
        listed = [cells[name] for name in takewhile(cells.__contains__, LETTERS.lower())]
    elif isinstance(listed, str):
        listed = parse_json(listed, "the list of choices")
    options = list(map(_text, listed)) if isinstance(listed, list) else []
    while options and not options[-1].strip():  # in a table, it has fewer than the others
        options.pop()
    if not 2 <= len(options) <= len(LETTERS):
        needs = "2 to 26 options, in the columns A, B, C and so on, or in a list `choices`"
        raise BadRow("bad question", f"it needs {needs}")
    return options


def _letter(answer: Any, options: list[str]) -> str | None:
    """It is a letter; or, in JSON, a whole number that counts from 0; or an option's text."""
    letters, text = LETTERS[: len(options)], _text(answer).strip()
    if not text:
        return None
    if text.upper() in list(letters):
        return text.upper()
    by_text = {
        letter for letter, each in zip(letters, options, strict=True) if each.strip() == text
    }
    if type(answer) is int and 0 <= answer < len(options):
        return letters[answer]
    if len(by_text) == 1 and not (text.isdigit() and int(text) <= len(options)):
        return by_text.pop()
    raise BadRow("bad question", f"its answer is {text!r:.40}; give one of {', '.join(letters)}")
