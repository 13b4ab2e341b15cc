"""Loading reward functions and scoring trajectories with them.

A function is called on many completions at once. If the call fails, it is repeated on smaller and
smaller parts, so that only the completions that cause the failure are lost.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from types import SimpleNamespace
from typing import Any

from raytune_llm.config.rewards import SCHEDULER, RewardSettings
from raytune_llm.data.chat.images import images_of
from raytune_llm.data.groups import Example
from raytune_llm.errors import UserError
from raytune_llm.rewards.builtin import BuiltIn
from raytune_llm.rewards.calls import CallFailure, Loadable, RewardCall, RewardResult
from raytune_llm.rewards.pictures import text_only
from raytune_llm.rewards.pool import FunctionPool, FunctionRunner
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten
from raytune_llm.user_code import UserFunction

_DUMMY_COMPLETION = "<think>2 + 2 = 4</think> <answer>4</answer>"
_MAX_TIMEOUTS = 8  # before a function that has never returned is given up for the step


@dataclass
class RewardFunctions:
    names: Sequence[str]
    pool: FunctionRunner
    num_workers: int  # how many calls the pool runs at once
    sample_rows: Sequence[Example]  # together they have every column of the dataset
    total_steps: int
    group_size: int
    has_environments: bool = False
    live: set[str] = field(default_factory=set)  # they read `environments`, so episodes call them
    measuring: set[str] = field(default_factory=set)  # they take the `len` of a text
    _take_messages: set[str] = field(default_factory=set)  # found to expect messages, not texts

    def dry_run(self) -> None:
        """Calls each function on a dummy completion, so that mistakes show before step 1.

        Raises if one needs a missing column or returns the wrong type. Any other failure is
        ignored, since the dummy text may be its cause.
        """
        turns = [{"role": "assistant", "content": _DUMMY_COMPLETION}]
        # At least two completions, or a function that returns one value would pass.
        rows = [row for row in self.sample_rows for _ in range(max(self.group_size, 2))]
        trajectories = [
            Trajectory(row, [0], [1.0], turns=turns, text=_DUMMY_COMPLETION) for row in rows
        ]
        results = self.pool.run([self.make_call(name, trajectories, 0) for name in self.names])
        for name, result in zip(self.names, results, strict=True):
            if isinstance(result, RewardResult) and result.needs_environments:
                self.live.add(name)
            elif isinstance(result, RewardResult):
                self.record(name, trajectories, result)

    def score(self, groups: TrajectoryGroups, step: int) -> None:
        """Sets each trajectory's `rewards` or its `failure`. No group is split between calls."""
        count = self.num_workers
        ends = sorted({len(groups) * part // count for part in range(count + 1)})
        parts = [groups[start:end] for start, end in pairwise(ends)]
        names = [name for name in self.names if name not in self.live]
        jobs = list(product(names, parts))
        failures = self._run([(name, flatten(part)) for name, part in jobs], step)
        failed_groups: dict[str, TrajectoryGroups] = {name: [] for name in names}
        for (name, part), failure in zip(jobs, failures, strict=True):
            failed_groups[name] += part if failure else []
        for name, failed in failed_groups.items():
            self._isolate_failures(name, failed, step, has_worked=len(failed) < len(groups))

    def _isolate_failures(
        self, name: str, groups: TrajectoryGroups, step: int, has_worked: bool
    ) -> None:
        """Retries each group alone, and then each trajectory of the groups that fail again.

        A function that has timed out on everything so far is not waited for on the rest.
        """
        pending = deque((group, True) for group in groups)
        timeouts: list[CallFailure] = []
        while pending and (has_worked or len(timeouts) < max(_MAX_TIMEOUTS, self.num_workers + 1)):
            batch = [pending.popleft() for _ in range(min(self.num_workers, len(pending)))]
            calls = [
                self.make_call(name, trajectories, step, has_whole_groups)
                for trajectories, has_whole_groups in batch
            ]
            for (trajectories, _), result in zip(batch, self.pool.run(calls), strict=True):
                if isinstance(result, RewardResult):
                    self.record(name, trajectories, result)
                    has_worked = True
                    continue
                timeouts += [result] * result.is_timeout
                if len(trajectories) == 1:
                    trajectories[0].failure = result.cause
                else:
                    pending += (([trajectory], False) for trajectory in trajectories)
        for trajectory in flatten([trajectories for trajectories, _ in pending]):
            trajectory.failure = timeouts[-1].cause

    def _run(self, jobs: list[tuple[str, list[Trajectory]]], step: int) -> list[CallFailure | None]:
        results = self.pool.run(
            [self.make_call(name, trajectories, step) for name, trajectories in jobs]
        )
        for (name, trajectories), result in zip(jobs, results, strict=True):
            if isinstance(result, RewardResult):
                self.record(name, trajectories, result)
        return [result if isinstance(result, CallFailure) else None for result in results]

    def record(self, name: str, trajectories: list[Trajectory], result: RewardResult) -> None:
        if result.needs_environments:
            raise UserError(
                f"The reward {name} reads `environments` only for some completions. Name "
                "`environments` among its parameters."
            )
        if result.measures_text:
            self.measuring.add(name)
        if result.takes_messages:
            self._take_messages.add(name)
        for trajectory, value in zip(trajectories, result.values, strict=True):
            trajectory.rewards[name] = value
            trajectory.metrics |= result.metrics
        for column, texts in result.extras.items():
            for trajectory, text in zip(trajectories, texts, strict=False):
                trajectory.extras[column] = text

    def make_call(
        self, name: str, trajectories: list[Trajectory], step: int, has_whole_groups: bool = True
    ) -> RewardCall:
        """Builds the keyword arguments: the rows' columns, and TRL's and ms-swift's names."""
        rows = [each.example for each in trajectories]
        ids = [each.sampled_ids for each in trajectories]
        columns = dict.fromkeys(
            column for row in (*self.sample_rows, *rows) for column in row.columns
        )
        row_ids = {
            "prompt_id": [row.place for row in rows],
            "request_id": [uuid.uuid4().hex for _ in rows],
        }
        arguments = row_ids | {
            column: [row.columns.get(column) for row in rows] for column in columns
        }
        provided = {
            "prompts": [each.prompt.messages[-1]["content"] for each in trajectories],
            "completions": [each.text for each in trajectories],
            "completion_ids": ids,
            "response_token_ids": ids,
            "messages": [text_only(each.messages) for each in trajectories],
            "finish_reason": ["length" if each.is_truncated else "stop" for each in trajectories],
            "is_truncated": [each.is_truncated for each in trajectories],
            "rollout_infos": [each.info for each in trajectories],
            "trainer_state": SimpleNamespace(
                global_step=max(step - 1, 0), max_steps=self.total_steps
            ),
        }
        if "images" not in columns:  # it is one if `columns` says that those are no images
            provided["images"] = [images_of(each.messages) for each in trajectories]
        as_messages = {
            "prompts": [text_only(each.prompt.messages) for each in trajectories],
            "completions": [text_only(each.turns) for each in trajectories],
        }
        return RewardCall(
            name,
            arguments | provided,
            as_messages,
            name in self._take_messages,
            frozenset(columns.keys() - provided.keys()),
            has_whole_groups,
            self.has_environments,
        )


def find_functions(names: Iterable[str], settings: dict[str, Any]) -> dict[str, UserFunction]:
    """Finds the user's functions: those among `names` that are written `file.py:function`."""
    return {n: replace(UserFunction.find(n), settings=settings) for n in names if ":" in n}


def start_functions(
    rewards: RewardSettings,
    found: Mapping[str, UserFunction],
    max_completion_tokens: int,
    scheduler: str | None = None,
) -> FunctionPool:
    """Makes the process pool for the reward functions.

    It loads the `scheduler` too, whose classes may be in `rollout_infos`.
    """
    user_functions = {name: function.on_this_node() for name, function in found.items()}
    functions: dict[str, Loadable] = {
        name: user_functions.get(given) or BuiltIn(given, rewards, max_completion_tokens)
        for name, given in zip(rewards.names, rewards.reward_funcs, strict=False)
    }
    if scheduler:
        functions[SCHEDULER] = user_functions[scheduler]
    return FunctionPool(functions, rewards.reward_num_workers, rewards.reward_timeout)
