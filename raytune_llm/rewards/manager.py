"""Combining a run's reward functions and reward models into one score for each trajectory.

    reward = sum(weight * value), over the rewards that gave a value

A failed reward never becomes a score:

- A function that returns None abstains, and the other rewards are summed without it.
- If a function raises, hangs or crashes on a trajectory, if any value is not finite, or if every
  reward abstains, the trajectory gets a `failure`. The RL step counts it and leaves it out of
  both the advantages and the loss.
- An error from a reward model, or a reward server that stays down, is raised to the caller.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from raytune_llm.config.online import ExternalServerSettings
from raytune_llm.config.paths import is_url
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.response_template import ReplyFormat
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.thoughts import THINK
from raytune_llm.data.groups import Message
from raytune_llm.external_server import ExternalServer
from raytune_llm.rewards.functions import RewardFunctions
from raytune_llm.rewards.scorer import Chat, Score, Scorer
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed

_TEXTS_PER_REQUEST = 64


class RewardModels(Protocol):
    """One or more reward models: in this process, in a Serve deployment, or behind a URL."""

    def score(self, items: Sequence[Chat]) -> list[list[Score]]:
        """Returns [items][models]."""


@dataclass(frozen=True)
class RewardManager:
    weights: dict[str, float]  # by the name that each reward is logged under
    functions: RewardFunctions | None
    models: Sequence[tuple[RewardModels, list[str]]]  # each with the names of its models
    format: ReplyFormat  # how the policy marks its reasoning

    def score(self, groups: TrajectoryGroups, step: int) -> None:
        """Sets each trajectory's `rewards`, and then either its `reward` or its `failure`."""
        groups = without_failed(groups)
        if not (self.weights and (trajectories := flatten(groups))):
            return
        chats = list(map(self._as_chat, trajectories))
        with ThreadPoolExecutor(len(self.models) + 1) as threads:  # models and functions overlap
            futures = [threads.submit(models.score, chats) for models, _ in self.models]
            if self.functions:
                self.functions.score(groups, step)
        for (_, names), future in zip(self.models, futures, strict=True):
            for trajectory, scores in zip(trajectories, future.result(), strict=True):
                trajectory.rewards.update(zip(names, (s.value for s in scores), strict=True))
                earlier = trajectory.metrics.get("reward_truncated")
                is_truncated = earlier or any(s.truncated for s in scores)
                trajectory.metrics["reward_truncated"] = float(is_truncated)
        for trajectory in trajectories:
            self._combine(trajectory)

    def _combine(self, trajectory: Trajectory) -> None:
        values = {n: v for n in self.weights if (v := trajectory.rewards.get(n)) is not None}
        if not_finite := [name for name, value in values.items() if not math.isfinite(value)]:
            trajectory.failure = f"The reward {not_finite[0]} gave {values[not_finite[0]]}."
            trajectory.rewards |= dict.fromkeys(not_finite)
        elif not values:
            trajectory.failure = trajectory.failure or "Every reward gave None."
        if not trajectory.failure:
            trajectory.reward = sum(self.weights[name] * value for name, value in values.items())

    def _as_chat(self, trajectory: Trajectory) -> Chat:
        turns = list(map(self._without_markers, trajectory.turns))
        return Chat(trajectory.prompt.messages + turns, trajectory.prompt.tools)

    def _without_markers(self, turn: Message) -> Message:
        """A reward model would read markers such as gpt-oss's `<|channel|>` as text."""
        if turn["role"] != "assistant" or "tool_calls" in turn:
            return turn
        if turn["content"].lstrip().startswith(THINK):  # which any template takes as it is
            return turn
        reply = ReplyReader(self.format, []).read(turn["content"], is_last=True)
        reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        return {"role": "assistant", "content": reply.content} | reasoning

    @classmethod
    def build(
        cls,
        rewards: RewardSettings,
        servers: ExternalServerSettings,
        template: ChatTemplate,
        functions: RewardFunctions | None,
        loaded: RewardModels | None,
        of_episodes: Sequence[str] = (),
    ) -> "RewardManager":
        """`loaded` are the entries of `reward_model` that are not URLs, in their order.

        `of_episodes` names the rewards that trajectories come with. Each has weight 1.
        """
        names = rewards.names
        named = list(zip(rewards.reward_model, names[len(rewards.reward_funcs) :], strict=True))
        models: list[tuple[RewardModels, list[str]]] = []
        if loaded:
            models.append((loaded, [name for path, name in named if not is_url(path)]))
        for url, name in (model for model in named if is_url(model[0])):
            server = ExternalServer("reward", url, servers.server_timeout, servers.server_api_key)
            models.append((RewardServer(server, template), [name]))
        weights = dict(zip(names, rewards.reward_weights or [1.0] * len(names), strict=True))
        weights |= dict.fromkeys(of_episodes, 1.0)
        return cls(weights, functions, models, find_reply_format(template))


@dataclass(frozen=True)
class LocalRewardModels:
    """Reward models that are loaded in this process."""

    scorers: Sequence[Scorer]

    def score(self, items: Sequence[Chat], max_length: int | None = None) -> list[list[Score]]:
        each = (scorer.score(items, max_length) for scorer in self.scorers)
        return list(map(list, zip(*each, strict=True)))


@dataclass(frozen=True)
class RewardServer:
    """A reward model behind a URL. It is sent each chat as the policy's template renders it."""

    server: ExternalServer
    template: ChatTemplate

    def score(self, items: Sequence[Chat]) -> list[list[Score]]:
        bos = self.template.special_tokens.get("bos_token") or ""
        adds_bos = self.template.encode("", is_plain=True)[:1] == [self.template.bos_id]
        texts = [
            self.template.render_for_server(*item).removeprefix(bos * adds_bos) for item in items
        ]
        batches = (
            texts[at : at + _TEXTS_PER_REQUEST] for at in range(0, len(texts), _TEXTS_PER_REQUEST)
        )
        return [[score] for batch in batches for score in self._score(batch)]

    def _score(self, texts: list[str]) -> list[Score]:
        response = self.server.json("", {"model": "model", "messages": texts})
        try:
            values = [math.nan if value is None else float(value) for value in response["scores"]]
            flags = response.get("truncated") or [False] * len(texts)
            return [Score(value, flag) for value, flag, _ in zip(values, flags, texts, strict=True)]
        except (KeyError, TypeError, ValueError):
            raise self.server.bad_response(response) from None
