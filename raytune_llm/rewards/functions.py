"""Scoring answers with reward functions, so that one bad answer costs only itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace

from raytune_llm.data.groups import Example
from raytune_llm.rewards.attempt import Attempt, Attempts, flat
from raytune_llm.rewards.calls import RewardCall, Rewarded
from raytune_llm.rewards.host import Failure
from raytune_llm.rewards.pool import Functions

_STAND_IN = "<think>2 + 2 = 4</think> <answer>4</answer>"
_MOST_HUNG_ROUNDS = 2


@dataclass
class RewardFunctions:
    names: Sequence[str]
    pool: Functions
    width: int  # how many calls the pool runs at once
    specimens: Sequence[Example]  # between them, they have every column
    total_steps: int
    _take_messages: set[str] = field(default_factory=set)

    def try_out(self) -> None:
        """Raises if one lacks a column or returns the wrong thing. It may fail on the text."""
        answer = [{"role": "assistant", "content": _STAND_IN}]
        rows = [*self.specimens, *self.specimens[:1]]  # never just one, which hides a wrong length
        attempts = [Attempt(row, [0], [1.0], turns=answer, text=_STAND_IN) for row in rows]
        self._run([(name, attempts) for name in self.names], 0)

    def score(self, groups: Attempts, step: int) -> None:
        """A call has whole groups. If it fails, its answers are tried one by one."""
        ends = sorted({len(groups) * part // self.width for part in range(self.width + 1)})
        parts = [flat(groups[start:end]) for start, end in pairwise(ends)]
        asked = [(name, part) for name in self.names for part in parts]
        failures = self._run(asked, step)
        for name in self.names:
            left = [
                a
                for (n, part), f in zip(asked, failures, strict=True)
                if f and n == name
                for a in part
            ]
            self._one_by_one(name, left, step)

    def _one_by_one(self, name: str, attempts: list[Attempt], step: int) -> None:
        """If it seems to hang on everything, the rest are not waited for."""
        hung_rounds, failures = 0, []
        for at in range(0, len(attempts), self.width):
            some = attempts[at : at + self.width]
            if hung_rounds < _MOST_HUNG_ROUNDS:
                failures = self._run([(name, [attempt]) for attempt in some], step)
                hung_rounds = hung_rounds + 1 if all(f and f.is_timeout for f in failures) else 0
            for attempt, failure in zip(some, failures, strict=False):
                attempt.failure = failure.cause if failure else attempt.failure

    def _run(self, asked: list[tuple[str, list[Attempt]]], step: int) -> list[Failure | None]:
        results = self.pool.run([self._call(name, attempts, step) for name, attempts in asked])
        for (name, attempts), result in zip(asked, results, strict=True):
            if isinstance(result, Rewarded):
                self._take(name, attempts, result)
        return [result if isinstance(result, Failure) else None for result in results]

    def _take(self, name: str, attempts: list[Attempt], result: Rewarded) -> None:
        if result.takes_messages:
            self._take_messages.add(name)
        for attempt, value in zip(attempts, result.values, strict=True):
            attempt.rewards[name] = value
            attempt.metrics |= result.metrics
        for column, texts in result.shown.items():
            for attempt, text in zip(attempts, texts, strict=False):
                attempt.shown[column] = text

    def _call(self, name: str, attempts: list[Attempt], step: int) -> RewardCall:
        rows, ids = [each.example for each in attempts], [each.sampled_ids for each in attempts]
        columns = dict.fromkeys(
            column for row in (*self.specimens, *rows) for column in row.columns
        )
        arguments = {column: [row.columns.get(column) for row in rows] for column in columns}
        ours = {
            "prompts": [row.messages[-1]["content"] for row in rows],
            "completions": [each.text for each in attempts],
            "completion_ids": ids,
            "response_token_ids": ids,
            "messages": [each.messages for each in attempts],
            "finish_reason": ["length" if each.is_cut else "stop" for each in attempts],
            "is_truncated": [each.is_cut for each in attempts],
            "rollout_infos": [each.info for each in attempts],
            "trainer_state": SimpleNamespace(
                global_step=max(step - 1, 0), max_steps=self.total_steps
            ),
        }
        as_messages = {
            "prompts": [row.messages for row in rows],
            "completions": [each.turns for each in attempts],
        }
        return RewardCall(name, arguments | ours, as_messages, name in self._take_messages)
