"""The rewards that have a name. They are called just as a user's function is."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raytune_llm.config.rewards import RewardSettings
from raytune_llm.rewards.calls import Unfit

_GOLD_COLUMNS = ("solution", "answer", "ground_truth")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_AFTER_HASHES = re.compile(r"####[ \t]*(-?\$?\.?\d[^\n]*)\s*\Z")  # as GSM8K ends an answer
_PROSE_OR_MARKED = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2}(?:[a-zA-Z]| \w)|\$|\\[(\[]|\\boxed")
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
        found = [cells for n in _GOLD_COLUMNS for c, cells in columns.items() if c.lower() == n]
        if not found:
            raise Unfit("needs the right answers, in a column `solution` or `answer`")
        golds = (
            next((c for c in cells if c not in (None, "")), None)
            for cells in zip(*found, strict=True)
        )
        pairs = zip(completions, golds, strict=True)
        return [None if gold is None else float(_is_right(text, str(gold))) for text, gold in pairs]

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
        size = self.settings.repetition_n_grams

        def repeated(words: list[str]) -> float:
            runs = [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]
            return 1 - len(set(runs)) / len(runs) if runs else 0.0

        penalty = self.settings.repetition_max_penalty
        return [penalty * repeated(text.lower().split()) for text in completions]

    def soft_overlong(self, completion_ids: list[list[int]]) -> list[float]:
        most, slope = self.settings.soft_max_length or self.longest, self.settings.soft_cache_length
        assert slope
        return [min(0.0, (most - slope - len(ids)) / slope) for ids in completion_ids]

    def environment(self, rollout_infos: list[dict[str, Any]]) -> list[float | None]:
        return [info.get("total_reward") for info in rollout_infos]


def _is_right(text: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    if (stated := _stated(text)) is not None:
        answer = _parsed(stated)
    else:
        latex = LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
        answer = parse(text, [latex], extraction_mode="first_match")
    return verify(_parsed(_stated(gold) or gold), answer)


def _stated(text: str) -> str | None:
    found = _TAGGED.search(text) or _AFTER_HASHES.search(text)
    return found[1].strip() if found else None


def _parsed(text: str) -> list[Any]:
    """Of bare LaTeX, math_verify would read only the first number."""
    from math_verify import parse

    is_bare = not _PROSE_OR_MARKED.search(text)
    return parse(f"${text.rstrip('.')}$" if is_bare else text, extraction_mode="first_match")
