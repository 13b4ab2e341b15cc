"""The built-in rewards. They are called in the same way as a user's function."""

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

# In order of preference. `solution` is last, since it is often worked out in prose.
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
_UNITS_PER_WORD: dict[str | None, int] = {"word": 1, "syllable": 2, "letter": 3}
_WORD = math.lcm(*_UNITS_PER_WORD.values())  # a word's length, such that each unit's is whole
_FORMAT = re.compile(
    r"<think>(?:(?!</think>).)*</think>\s*<answer>(?:(?!</answer>).)*</answer>", re.DOTALL
)


@dataclass(frozen=True)
class BuiltIn:
    """The reward `name`, which is the method of that name."""

    name: str
    settings: RewardSettings
    max_completion_tokens: int

    def __str__(self) -> str:
        return f"The reward {self.name}"

    def get(self) -> Callable[..., Any]:
        if self.name in ("accuracy", "cosine"):
            import math_verify  # noqa: F401 (slow, so outside `reward_timeout`)
        return getattr(self, self.name)

    def accuracy(self, completions: list[str], **columns: Any) -> list[float | None]:
        """1 if the completion states the gold answer, else 0. None if the row has none."""
        pairs = zip(completions, _gold_answers(columns, len(completions)), strict=True)
        grades = (None if gold is None else grade(text, gold) for text, gold in pairs)
        return [None if is_correct is None else float(is_correct) for is_correct in grades]

    def format(self, completions: list[str]) -> list[float]:
        """1 for exactly `<think>...</think><answer>...</answer>`, else 0."""
        return [float(bool(_FORMAT.fullmatch(text))) for text in completions]

    def cosine(
        self, completions: list[str], completion_ids: list[list[int]], **columns: Any
    ) -> list[float | None]:
        """Accuracy, scaled along half a cosine from the shortest length to the longest."""
        settings = self.settings

        def value(is_correct: float, length: int) -> float:
            short, long = settings.cosine_min_len_value_wrong, settings.cosine_max_len_value_wrong
            if is_correct:
                short, long = (
                    settings.cosine_min_len_value_correct,
                    settings.cosine_max_len_value_correct,
                )
            progress = min(length / (settings.cosine_max_len or self.max_completion_tokens), 1)
            return short + (long - short) * (1 - math.cos(math.pi * progress)) / 2

        pairs = zip(self.accuracy(completions, **columns), completion_ids, strict=True)
        return [
            None if is_correct is None else value(is_correct, len(ids)) for is_correct, ids in pairs
        ]

    def repetition(self, completions: list[str]) -> list[float]:
        """A penalty in proportion to the share of n-grams that are repeats."""
        size, penalty = self.settings.repetition_n_grams, self.settings.repetition_max_penalty
        per_text = (_ngrams(text, size) for text in completions)
        return [
            penalty * (1 - len(set(ngrams)) / len(ngrams)) if ngrams else 0.0 for ngrams in per_text
        ]

    def soft_overlong(self, completion_ids: list[list[int]]) -> list[float]:
        """DAPO's length penalty: 0, falling linearly to -1 over the last tokens allowed."""
        limit, ramp = (
            self.settings.soft_max_length or self.max_completion_tokens,
            self.settings.soft_cache_length,
        )
        assert ramp
        return [min(0.0, (limit - ramp - len(ids)) / ramp) for ids in completion_ids]

    def environment(self, rollout_infos: list[dict[str, Any]]) -> list[float | None]:
        """The `total_reward` that the multi-turn scheduler left in `Episode.info`."""
        return [info.get("total_reward") for info in rollout_infos]


def _gold_answers(columns: dict[str, Any], count: int) -> list[Any]:
    """For each row, the first cell among `_ANSWER_COLUMNS` that is not empty."""
    by_name = {name.lower(): cells for name, cells in columns.items()}
    found = {name: by_name[name] for name in _ANSWER_COLUMNS if name in by_name}
    if not found:
        raise InvalidFunction(
            "needs the right answers, in a column `answer`, `solution` or `ground_truth`"
        )
    for name, cells in found.items():
        if isinstance(cells, str) or not isinstance(cells, Sized) or len(cells) != count:
            raise InvalidFunction(
                f"needs `{name}` as a list, with an item for each of {count} completions"
            )
    if "reward_model" in found:
        found["reward_model"] = list(map(_ground_truth, found["reward_model"]))
    answers = [next(filter(_is_filled, row), None) for row in zip(*found.values(), strict=True)]
    if any(isinstance(answer, dict) for answer in answers):
        raise InvalidFunction(
            "cannot read an object as an answer. Name its field, as --columns.solution a.b"
        )
    return answers


def _ground_truth(cell: Any) -> Any:
    """The gold answer in verl's `reward_model` column, which a CSV file holds as JSON."""
    with suppress(TypeError, ValueError):
        cell = json.loads(cell)
    return cell.get("ground_truth") if isinstance(cell, dict) else None


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, float):
        return not math.isnan(cell)
    return cell is not None and str(cell).strip() not in ("", "[]")


def _ngrams(text: str, size: int) -> list[tuple[str, ...]]:
    """Word n-grams. In scripts without spaces, two syllables or three letters count as a word."""
    found = list(_UNIT.finditer(text.lower()))
    units = [unit[0] for unit in found]
    ends = list(accumulate(_WORD // _UNITS_PER_WORD[unit.lastgroup] for unit in found))
    stops = (bisect_left(ends, start + size * _WORD) + 1 for start in [0, *ends])
    return [tuple(units[at:stop]) for at, stop in enumerate(stops) if stop <= len(units)]
