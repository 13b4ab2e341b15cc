"""A multiple-choice question, and reading one from a row."""

import json
import logging
import re
from collections.abc import Iterable
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from raytune_llm.data.rows.columns import Columns, plain_name
from raytune_llm.data.rows.values import parse_json
from raytune_llm.data.sources.source import RawRow
from raytune_llm.errors import BadRow, UserError

log = logging.getLogger(__name__)

_PASSAGES = ("context", "passage", "article")
_MEDIA = re.compile(r"(image|audio|video)(s|_\d+)?")
COLUMNS = Columns(names=tuple((name, name) for name in ("a", "b", "choices", "options")))


class Question(NamedTuple):
    text: str
    options: list[str]
    answer: str | None  # a letter

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.options)]


class QuestionRow(NamedTuple):
    """A question, with where it was read from and the subject that its row gives."""

    question: Question
    place: str
    subject: str  # empty unless the row names it
    category: str


class _Answer(NamedTuple):
    """The letter that a cell of the `answer` column means, under each possible reading."""

    text: str
    by_index: str | None  # as a letter; or, in JSON, as a whole number that counts from 0
    by_text: str | None  # as an option's text
    may_be_one_based: bool  # it could also be an index that counts from 1

    @property
    def is_only_text(self) -> bool:
        return bool(self.by_text and not self.by_index and not self.may_be_one_based)


def read_questions(rows: Iterable[RawRow]) -> list[QuestionRow]:
    """Reads one file's questions. A bad row is an error: dropping it would change the score.

    An answer such as "a" or 2 can be an index or an option's text, so the whole file decides.
    """
    found = []
    for row in rows:
        try:
            found.append(_read(row))
        except BadRow as error:
            raise UserError(f"{row.place}: {error.detail}.") from None
    answered = {row.place: answer for row, answer in found if answer.text}
    all_fit_text = all(answer.by_text for answer in answered.values())
    are_texts = all_fit_text and any(answer.is_only_text for answer in answered.values())
    ambiguous = [at for at, each in answered.items() if each.by_index not in (None, each.by_text)]
    if all_fit_text and ambiguous and not are_texts:
        log.warning(
            "%s: its answer is taken as a letter or a number from 0, though it is also an option.",
            ambiguous[0],
        )
    return [_with_answer(row, answer, are_texts) for row, answer in found]


def _with_answer(row: QuestionRow, answer: _Answer, is_text: bool) -> QuestionRow:
    letter = answer.by_text if is_text or answer.is_only_text else answer.by_index
    if answer.text and not letter:
        letters = ", ".join(row.question.letters)
        raise UserError(f"{row.place}: its answer is {answer.text!r:.40}; give one of {letters}.")
    return row._replace(question=row.question._replace(answer=letter))


def _read(row: RawRow) -> tuple[QuestionRow, _Answer]:
    if row.fault:
        raise BadRow("bad question", row.fault)
    if not isinstance(cells := parse_json(row.text, "the row"), dict):
        raise BadRow("bad question", "a row must be a JSON object")
    cells = {plain_name(name): cell for name, cell in cells.items() if cell is not None}
    if not (text := _text(cells.get("question"))).strip():
        raise BadRow("bad question", f"it has no `question`; its columns are {', '.join(cells)}")
    media = (cell for name, cell in cells.items() if cell and _MEDIA.fullmatch(name))
    if any(_text(cell).strip("[] ") for cell in media):
        raise BadRow(
            "bad question",
            "it has an image, audio or video, and `task` asks only with text. For images, write "
            "the options into a prompt, and give `eval_dataset` with `reward_funcs: accuracy`",
        )
    passages = filter(str.strip, (_text(cells.get(name)) for name in _PASSAGES))
    question = Question("\n\n".join([*passages, text]), _options(cells), None)
    subject, category = (_text(cells.get(name)).strip() for name in ("subject", "category"))
    return QuestionRow(question, row.place, subject, category), _answer(
        cells.get("answer"), question
    )


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)


def _options(cells: dict[str, Any]) -> list[str]:
    listed = cells.get("choices", cells.get("options"))
    if listed is None:
        listed = [cells[name] for name in takewhile(cells.__contains__, LETTERS.lower())]
    elif isinstance(listed, str):
        listed = parse_json(listed, "the list of choices")
    options = list(map(_text, listed)) if isinstance(listed, list) else []
    while options and not options[-1].strip():  # a table pads short rows with empty cells
        options.pop()
    if not 2 <= len(options) <= len(LETTERS):
        needs = "2 to 26 options, in the columns A, B, C and so on, or in a list `choices`"
        raise BadRow("bad question", f"it needs {needs}")
    return options


def _answer(cell: Any, question: Question) -> _Answer:
    letters, text = list(question.letters), _text(cell).strip()
    by_index = text.upper() if text.upper() in letters else None
    if type(cell) is int and 0 <= cell < len(letters):
        by_index = letters[cell]
    pairs = zip(letters, question.options, strict=True)
    same = [letter for letter, option in pairs if text and option.strip() == text]
    may_be_one_based = text.isdecimal() and float(text) <= len(letters)
    return _Answer(text, by_index, same[0] if len(same) == 1 else None, may_be_one_based)
