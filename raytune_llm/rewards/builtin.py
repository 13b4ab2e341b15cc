"""The rewards that have a name. They are called just as a user's function is."""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import regex

from raytune_llm.config.rewards import RewardSettings
from raytune_llm.rewards.calls import InvalidFunction
from raytune_llm.rewards.grading import grade

# A final answer comes before `solution`, which is often worked out in prose.
_ANSWER_COLUMNS = (
    *("ground_truth", "reward_model.ground_truth", "reward_model"),
    *("answer", "final_answer", "expected_answer", "solution"),
)
_SYLLABIC = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Tibetan}"
_UNSPACED = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer, Burmese and others
_UNIT = regex.compile(
    rf"(?P<syllable>(?=[{_SYLLABIC}])\X)|(?P<letter>(?=[{_UNSPACED}])\X)"
    rf"|(?P<word>[^\s{_SYLLABIC}{_UNSPACED}]+)"
)
_LETTERS_IN_A_WORD: dict[str | None, int] = {"word": 1, "syllable": 2, "letter": 3}
_WORD = math.lcm(*_LETTERS_IN_A_WORD.values())
_FORMAT = re.compile(
    r"<think>(?:(?!</think>).)*</think>\s*<answer>(?:(?!</answer>).)*</answer>", re.DOTALL
)


@dataclass(frozen=True)
class BuiltIn:
    name: str
    settings: RewardSettings
    longest: int  # the most tokens in an answer

    def __str__(self) -> str:
        return f"The reward {self.name}"

    def get(self) -> Callable[..., Any]:
        if self.name in ("accuracy", "cosine"):
            import math_verify  # noqa: F401 (slow, and not to count against a call's time)
        return getattr(self, self.name)

    def accuracy(self, completions: list[str], **columns: Any) -> list[float | None]:
        pairs = zip(completions, _right_answers(columns, len(completions)), strict=True)
        grades = (None if right is None else grade(text, right) for text, right in pairs)
        return [None if is_right is None else float(is_right) for is_right in grades]

    def format(self, completions: list[str]) -> list[float]:
        return [float(bool(_FORMAT.fullmatch(text))) for text in completions]

    def cosine(
        self, completions: list[str], completion_ids: list[list[int]], **columns: Any
    ) -> list[float | None]:
        given = self.settings

        def value(is_right: float, length: int) -> float:
            short, long = given.cosine_min_len_value_wrong, given.cosine_max_len_value_wrong
            if is_right:
                short, long = given.cosine_min_len_value_correct, given.cosine_max_len_value_correct
            share = min(length / (given.cosine_max_len or self.longest), 1)
            return short + (long - short) * (1 - math.cos(math.pi * share)) / 2

        pairs = zip(self.accuracy(completions, **columns), completion_ids, strict=True)
        return [None if is_right is None else value(is_right, len(ids)) for is_right, ids in pairs]

    def repetition(self, completions: list[str]) -> list[float]:
        size, penalty = self.settings.repetition_n_grams, self.settings.repetition_max_penalty
        every = (_runs(text, size) for text in completions)
        return [penalty * (1 - len(set(runs)) / len(runs)) if runs else 0.0 for runs in every]

    def soft_overlong(self, completion_ids: list[list[int]]) -> list[float]:
        most, slope = self.settings.soft_max_length or self.longest, self.settings.soft_cache_length
        assert slope
        return [min(0.0, (most - slope - len(ids)) / slope) for ids in completion_ids]

    def environment(self, rollout_infos: list[dict[str, Any]]) -> list[float | None]:
        return [info.get("total_reward") for info in rollout_infos]


def _right_answers(columns: dict[str, Any], count: int) -> list[Any]:
    """For each row, its first cell that is filled among those that can hold the answer."""
    by_name = {name.lower(): cells for name, cells in columns.items()}
    found = [name for name in _ANSWER_COLUMNS if name in by_name]
    if not found:
        raise InvalidFunction(
            "needs the right answers, in a column `answer`, `solution` or `ground_truth`"
        )
    for name in found:
        if (
            isinstance(by_name[name], str)
            or not isinstance(by_name[name], Sized)
            or len(by_name[name]) != count
        ):
            raise InvalidFunction(
                f"needs `{name}` as a list, with an item for each of {count} completions"
            )
    by_name["reward_model"] = list(map(_ground_truth, by_name.get("reward_model", ())))
    rows = zip(*(by_name[name] for name in found), strict=True)
    answers = [next(filter(_is_filled, cells), None) for cells in rows]
    if any(isinstance(answer, dict) for answer in answers):
        raise InvalidFunction(
            "cannot read an object as an answer. Name its field, as --columns.solution a.b"
        )
    return answers


def _ground_truth(cell: Any) -> Any:
    """Of verl's `reward_model`, which a CSV file holds as JSON."""
    with suppress(TypeError, ValueError):
        cell = json.loads(cell)
    return cell.get("ground_truth") if isinstance(cell, dict) else None


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, float):
        return not math.isnan(cell)
    return cell is not None and str(cell).strip() not in ("", "[]")


def _runs(text: str, size: int) -> list[tuple[str, ...]]:
    """Each run of `size` words. A script without spaces has so many letters for a word."""
    found = list(_UNIT.finditer(text.lower()))
    units = [unit[0] for unit in found]
    ends = list(accumulate(_WORD // _LETTERS_IN_A_WORD[unit.lastgroup] for unit in found))
    stops = (bisect_left(ends, start + size * _WORD) + 1 for start in [0, *ends])
    return [tuple(units[at:stop]) for at, stop in enumerate(stops) if stop <= len(units)]
