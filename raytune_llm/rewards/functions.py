"""Scoring answers with reward functions, so that one bad answer costs only itself."""

import uuid
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from types import SimpleNamespace
from typing import Any

from raytune_llm.config.rewards import SCHEDULER, RewardSettings
from raytune_llm.data.groups import Example
from raytune_llm.rewards.builtin import BuiltIn
from raytune_llm.rewards.calls import CallFailure, Loadable, RewardCall, RewardResult
from raytune_llm.rewards.pool import FunctionPool, FunctionRunner
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten
from raytune_llm.user_code import UserFunction

_STAND_IN = "<think>2 + 2 = 4</think> <answer>4</answer>"
_MOST_HANGS = 8


@dataclass
class RewardFunctions:
    names: Sequence[str]
    pool: FunctionRunner
    width: int  # how many calls the pool runs at once
    specimens: Sequence[Example]  # between them, they have every column
    total_steps: int
    group_size: int
    _take_messages: set[str] = field(default_factory=set)

    def dry_run(self) -> None:
        """Raises if one lacks a column or returns the wrong thing. It may fail on the text."""
        answer = [{"role": "assistant", "content": _STAND_IN}]
        # Never just one answer, which would hide a wrong length.
        rows = [row for row in self.specimens for _ in range(max(self.group_size, 2))]
        attempts = [Trajectory(row, [0], [1.0], turns=answer, text=_STAND_IN) for row in rows]
        self._run([(name, attempts) for name in self.names], 0)

    def score(self, groups: TrajectoryGroups, step: int) -> None:
        """A call has whole groups."""
        ends = sorted({len(groups) * part // self.width for part in range(self.width + 1)})
        parts = [groups[start:end] for start, end in pairwise(ends)]
        asked = list(product(self.names, parts))
        failures = self._run([(name, flatten(part)) for name, part in asked], step)
        left: dict[str, TrajectoryGroups] = {name: [] for name in self.names}
        for (name, part), failure in zip(asked, failures, strict=True):
            left[name] += part if failure else []
        for name, suspects in left.items():
            self._find_faults(name, suspects, step, has_worked=len(suspects) < len(groups))

    def _find_faults(
        self, name: str, groups: TrajectoryGroups, step: int, has_worked: bool
    ) -> None:
        """Each group alone, and then each answer of those that fail again.

        A function that has hung on all that it was given is not waited for on the rest.
        """
        waiting = deque((group, True) for group in groups)
        hangs: list[CallFailure] = []
        while waiting and (has_worked or len(hangs) < max(_MOST_HANGS, self.width + 1)):
            some = [waiting.popleft() for _ in range(min(self.width, len(waiting)))]
            calls = [self._call(name, attempts, step, is_whole) for attempts, is_whole in some]
            for (attempts, _), result in zip(some, self.pool.run(calls), strict=True):
                if isinstance(result, RewardResult):
                    self._take(name, attempts, result)
                    has_worked = True
                    continue
                hangs += [result] * result.is_timeout
                if len(attempts) == 1:
                    attempts[0].failure = result.cause
                else:
                    waiting += (([attempt], False) for attempt in attempts)
        for attempt in flatten([attempts for attempts, _ in waiting]):
            attempt.failure = hangs[-1].cause

    def _run(
        self, asked: list[tuple[str, list[Trajectory]]], step: int
    ) -> list[CallFailure | None]:
        results = self.pool.run([self._call(name, attempts, step) for name, attempts in asked])
        for (name, attempts), result in zip(asked, results, strict=True):
            if isinstance(result, RewardResult):
                self._take(name, attempts, result)
        return [result if isinstance(result, CallFailure) else None for result in results]

    def _take(self, name: str, attempts: list[Trajectory], result: RewardResult) -> None:
        if result.takes_messages:
            self._take_messages.add(name)
        for attempt, value in zip(attempts, result.values, strict=True):
            attempt.rewards[name] = value
            attempt.metrics |= result.metrics
        for column, texts in result.shown.items():
            for attempt, text in zip(attempts, texts, strict=False):
                attempt.extras[column] = text

    def _call(
        self, name: str, attempts: list[Trajectory], step: int, is_whole: bool = True
    ) -> RewardCall:
        rows, ids = [each.example for each in attempts], [each.sampled_ids for each in attempts]
        columns = dict.fromkeys(
            column for row in (*self.specimens, *rows) for column in row.columns
        )
        ids_of = {
            "prompt_id": [row.place for row in rows],
            "request_id": [uuid.uuid4().hex for _ in rows],
        }
        arguments = ids_of | {
            column: [row.columns.get(column) for row in rows] for column in columns
        }
        ours = {
            "prompts": [row.messages[-1]["content"] for row in rows],
            "completions": [each.text for each in attempts],
            "completion_ids": ids,
            "response_token_ids": ids,
            "messages": [each.messages for each in attempts],
            "finish_reason": ["length" if each.is_truncated else "stop" for each in attempts],
            "is_truncated": [each.is_truncated for each in attempts],
            "rollout_infos": [each.info for each in attempts],
            "trainer_state": SimpleNamespace(
                global_step=max(step - 1, 0), max_steps=self.total_steps
            ),
        }
        as_messages = {
            "prompts": [row.messages for row in rows],
            "completions": [each.turns for each in attempts],
        }
        return RewardCall(
            name,
            arguments | ours,
            as_messages,
            name in self._take_messages,
            frozenset(columns.keys() - ours.keys()),
            is_whole,
        )


def find_functions(names: Iterable[str], settings: dict[str, Any]) -> dict[str, UserFunction]:
    """The user's own, by the names that the config gives."""
    return {n: replace(UserFunction.find(n), settings=settings) for n in names if ":" in n}


def start_functions(
    rewards: RewardSettings,
    found: Mapping[str, UserFunction],
    most_sampled: int,
    scheduler: str | None = None,
) -> FunctionPool:
    own = {name: function.on_this_node() for name, function in found.items()}
    functions: dict[str, Loadable] = {
        name: own.get(given) or BuiltIn(given, rewards, most_sampled)
        for name, given in zip(rewards.names, rewards.reward_funcs, strict=False)
    }
    if scheduler:
        functions[SCHEDULER] = own[scheduler]
    return FunctionPool(functions, rewards.reward_num_workers, rewards.reward_timeout)
