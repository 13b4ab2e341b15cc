"""Reads a run's completions.jsonl: an index of its rollouts, to sort, filter and search.

A line is one step, as parallel lists. The index keeps each rollout's numbers and each line's place
in the file. Texts are read again when they are shown or searched.
"""

import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from raytune_llm.errors import UserError
from raytune_llm.storage.location import FileStat, Location
from raytune_llm.training.run_folder import COMPLETIONS, Record

GROUPS_PER_PAGE = 5
REWARD, ADVANTAGE = "total_reward", "advantages"
# Files from before these four were added have none of them.
GROUP, TOKENS = "rollout/group", "rollout/tokens"
FINISH_REASON, THUMBNAILS = "rollout/finish_reason", "rollout/thumbnails"
LENGTH = "rollout/length"  # only in the index: tokens, or else characters

_NOT_OWN_COLUMNS = {"step", "row", "prompt", "completion", "other_branches", "failure"}
_NOT_OWN_COLUMNS |= {GROUP, TOKENS, FINISH_REASON, THUMBNAILS}
_CHUNK_BYTES = 2**23
_SAME_IN_JSON = re.compile(r"[\w <>/.=+*'-]+", re.ASCII)


class Rollout(NamedTuple):
    position: int  # in its line's lists
    numbers: dict[str, float]  # its length, and each finite reward and advantage
    is_truncated: bool
    has_failed: bool
    calls_tools: bool


class Line(NamedTuple):
    start: int
    size: int
    checksum: int


class Group(NamedTuple):
    """The rollouts of one prompt in one step."""

    line: Line
    step: int
    row: str
    rollouts: list[Rollout]
    rewards: list[float]  # of those that have one


FILTERS: dict[str, Callable[[Group, Rollout], bool]] = {
    "All": lambda group, rollout: True,
    "Truncated": lambda group, rollout: rollout.is_truncated,
    "Failed": lambda group, rollout: rollout.has_failed,
    "With tool calls": lambda group, rollout: rollout.calls_tools,
    "Groups with equal rewards": lambda group, rollout: len(set(group.rewards)) == 1,
    "Groups with unequal rewards": lambda group, rollout: len(set(group.rewards)) > 1,
}


@dataclass(frozen=True)
class Query:
    step: int | None = None  # stands for the nearest that was logged; None for all
    row: str = ""
    search: str = ""
    filter: str = "All"
    sort: str = "step"  # or one of `RolloutLog.columns`
    is_descending: bool = True


class ShownGroup(NamedTuple):
    step: int
    row: str
    records: list[Record]  # of the whole group, in the query's order
    matches: list[bool]
    thumbnails: dict[str, str]


class Results(NamedTuple):
    groups: list[ShownGroup]  # those of one page
    page: int  # from 0
    page_count: int
    group_count: int
    rollout_count: int


class RolloutLog:
    """One run's file, which may still grow, or be replaced. Threads may share it."""

    def __init__(self, folder: Location) -> None:
        self._file, self._lock = folder / COMPLETIONS, threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self.version = object()  # stays the same while the file only grows
        self.columns: list[str] = []  # those with numbers
        self.unreadable_lines = 0
        self._stat: FileStat | None = None
        self._lines: list[Line] = []
        self._groups: list[Group] = []
        self._needle = ""
        self._hits: dict[Line, set[int]] = {}

    def refresh(self) -> None:
        """Indexes the whole lines that were added, or all of a file that was replaced."""
        with self._lock:
            stat = self._file.parent.files(recursive=False).get(COMPLETIONS)
            if stat == self._stat:
                return
            if any(self._read(line) is None for line in self._lines[:1] + self._lines[-1:]):
                self._clear()
            end = sum(line.start + line.size + 1 for line in self._lines[-1:])
            for start, content in _lines_from(self._file, end):
                self._index(Line(start, len(content), hash(content)), content)
            self._stat = stat

    def steps(self, row: str = "") -> list[int]:
        return sorted({group.step for group in self._groups if row in ("", group.row)})

    def nearest_step(self, query: Query) -> int | None:
        if (wanted := query.step) is None:
            return None
        return min(self.steps(query.row), key=lambda step: abs(step - wanted), default=wanted)

    def mean_rewards(self, row: str = "") -> dict[int, float]:
        """By step: of all prompts, or of one."""
        rewards: dict[int, list[float]] = defaultdict(list)
        for group in self._groups:
            if group.rewards and row in ("", group.row):
                rewards[group.step] += group.rewards
        return {step: fmean(values) for step, values in sorted(rewards.items())}

    def find(self, query: Query, page: int = 0) -> Results:
        """The groups that have a matching rollout. Each is sorted by its first that matches."""
        with self._lock:
            step = self.nearest_step(query)
            found = self._matches(query, step)
            key = _sort_key(query)
            if query.sort == "step":
                found.sort(key=lambda pair: pair[0].step, reverse=query.is_descending)
            else:
                found.sort(key=lambda pair: min(map(key, pair[1])))
            page_count = math.ceil(len(found) / GROUPS_PER_PAGE)
            page = max(min(page, page_count - 1), 0)
            on_page = found[page * GROUPS_PER_PAGE :][:GROUPS_PER_PAGE]
            lines = {line: json.loads(self._reread(line)) for line in {g.line for g, _ in on_page}}
            shown = [_shown(group, matching, lines[group.line], key) for group, matching in on_page]
            rollout_count = sum(len(matching) for _, matching in found)
            return Results(shown, page, page_count, len(found), rollout_count)

    def _matches(self, query: Query, step: int | None) -> list[tuple[Group, list[Rollout]]]:
        found = []
        passes = FILTERS[query.filter]
        for group in self._groups:
            if step in (None, group.step) and query.row in ("", group.row):
                matching = [each for each in group.rollouts if passes(group, each)]
                if matching and query.search:
                    positions = self._search(group.line, query.search.lower())
                    matching = [each for each in matching if each.position in positions]
                if matching:
                    found.append((group, matching))
        return found

    def _search(self, line: Line, needle: str) -> set[int]:
        """The positions of the rollouts that have it. The last search's are kept, for its pages."""
        if needle != self._needle:
            self._needle, self._hits = needle, {}
        if line not in self._hits:
            content = self._reread(line)
            is_absent = _SAME_IN_JSON.fullmatch(needle) and needle.encode() not in content.lower()
            records = [] if is_absent else _records(json.loads(content))
            self._hits[line] = {at for at, each in enumerate(records) if needle in _text(each)}
        return self._hits[line]

    def _index(self, line: Line, content: bytes) -> None:
        self._lines.append(line)
        try:
            groups = list(_groups(line, _records(json.loads(content))))
        except (ValueError, TypeError, KeyError, AttributeError):
            self.unreadable_lines += 1
            return
        self._groups += groups
        names = (name for group in groups for each in group.rollouts for name in each.numbers)
        self.columns = list(dict.fromkeys([*self.columns, *names]))

    def _read(self, line: Line) -> bytes | None:
        content = self._file.read(line.start, line.size)
        return content if hash(content) == line.checksum else None

    def _reread(self, line: Line) -> bytes:
        if (content := self._read(line)) is None:
            self._clear()
            raise UserError(f"{self._file} was replaced while it was read. Try again.")
        return content


def as_messages(value: Any, role: str) -> list[Record]:
    """A record's prompt or completion, which is either messages or one message's text."""
    return value if isinstance(value, list) else [{"role": role, "content": value or ""}]


def message_parts(message: Record) -> Iterator[tuple[str, str]]:
    """What a message says, as pairs of a kind and a text."""
    for key, value in message.items():
        if key == "tool_calls":
            for call in value or ():
                function = call.get("function", call)
                yield "tool call", f"{function.get('name')}\n{_as_text(function.get('arguments'))}"
        elif value and key not in ("role", "name", "images", "tool_call_id"):
            yield key, _as_text(value)


def own_columns(record: Record) -> Record:
    """Its rewards, its advantage, and what reward functions logged."""
    return {name: value for name, value in record.items() if name not in _NOT_OWN_COLUMNS}


def count_characters(record: Record) -> int:
    turns = as_messages(record["completion"], "assistant")
    sampled = (each for each in turns if each["role"] == "assistant")
    return sum(len(text) for each in sampled for _, text in message_parts(each))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(record: Record) -> str:
    """All that a search looks at, in lower case."""
    texts = [record.get("row") or "", record.get("failure") or ""]
    texts += [value for value in own_columns(record).values() if isinstance(value, str)]
    for branch in (record, *(record.get("other_branches") or ())):
        for key in ("prompt", "completion"):
            texts += [text for m in as_messages(branch[key], "") for _, text in message_parts(m)]
    return "\n".join(texts).lower()


def _lines_from(file: Location, start: int) -> Iterator[tuple[int, bytes]]:
    """Each line and its offset. The last piece is left: it is empty, or still being written."""
    rest = b""
    while chunk := file.read(start + len(rest), _CHUNK_BYTES):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield start, line
            start += len(line) + 1


def _records(lists: Record) -> list[Record]:
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _groups(line: Line, records: list[Record]) -> Iterator[Group]:
    def group_of(at: int) -> tuple[int, str, int | None]:
        return int(records[at]["step"]), str(records[at]["row"]), records[at].get(GROUP)

    for (step, row, _), positions in groupby(range(len(records)), group_of):
        rollouts = [_rollout(at, records[at]) for at in positions]
        rewards = [each.numbers[REWARD] for each in rollouts if REWARD in each.numbers]
        yield Group(line, step, row, rollouts, rewards)


def _rollout(position: int, record: Record) -> Rollout:
    numbers = {
        name: value
        for name, value in own_columns(record).items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    numbers[LENGTH] = record[TOKENS] if TOKENS in record else count_characters(record)
    reason, calls_tools = record.get(FINISH_REASON), False
    for branch in (record, *(record.get("other_branches") or ())):
        for key, role in (("prompt", "user"), ("completion", "assistant")):
            calls = [each.get("tool_calls") for each in as_messages(branch[key], role)]
            calls_tools |= key == "completion" and any(calls)
    has_failed = bool(record.get("failure"))
    return Rollout(
        position, numbers, reason == "length", has_failed, calls_tools or reason == "tool_calls"
    )


def _sort_key(query: Query) -> Callable[[Rollout], float]:
    """Those without that number come last, in either direction."""
    sign = -1 if query.is_descending else 1
    return lambda rollout: sign * rollout.numbers.get(query.sort, sign * math.inf)


def _shown(
    group: Group, matching: list[Rollout], lists: Record, key: Callable[[Rollout], float]
) -> ShownGroup:
    positions = [each.position for each in sorted(group.rollouts, key=key)]
    records = [{name: values[at] for name, values in lists.items()} for at in positions]
    matched = {each.position for each in matching}
    thumbnails = {k: v for each in lists.get(THUMBNAILS, ()) for k, v in (each or {}).items()}
    return ShownGroup(
        group.step, group.row, records, [at in matched for at in positions], thumbnails
    )
