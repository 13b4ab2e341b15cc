"""All of a run's rewards together: functions, reward models and score routes."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from raytune_llm.config.online import SideServerSettings
from raytune_llm.config.paths import is_url
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.reply_format import ReplyFormat, find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Message
from raytune_llm.external_server import ExternalServer
from raytune_llm.rewards.functions import RewardFunctions
from raytune_llm.rewards.scorer import Chat, Score, Scorer
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed

_TEXTS_AT_ONCE = 64


class RewardModels(Protocol):
    def score(self, items: Sequence[Chat]) -> list[list[Score]]:
        """For each item, a score from each of its models."""


@dataclass(frozen=True)
class LocalRewardModels:
    scorers: Sequence[Scorer]

    def score(self, items: Sequence[Chat], max_length: int | None = None) -> list[list[Score]]:
        each = (scorer.score(items, max_length) for scorer in self.scorers)
        return list(map(list, zip(*each, strict=True)))


@dataclass(frozen=True)
class RewardServer:
    """It is sent each conversation as the policy's template writes it."""

    server: ExternalServer
    template: ChatTemplate

    def score(self, items: Sequence[Chat]) -> list[list[Score]]:
        bos = self.template.special_tokens.get("bos_token") or ""
        adds_bos = self.template.encode("", is_plain=True)[:1] == [self.template.bos_id]
        texts = [
            self.template.render_for_server(*item).removeprefix(bos * adds_bos) for item in items
        ]
        parts = (texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE))
        return [[score] for part in parts for score in self._score(part)]

    def _score(self, texts: list[str]) -> list[Score]:
        answer = self.server.json("", {"model": "model", "messages": texts})
        try:
            values = [math.nan if value is None else float(value) for value in answer["scores"]]
            cuts = answer.get("truncated") or [False] * len(texts)
            return [Score(value, cut) for value, cut, _ in zip(values, cuts, texts, strict=True)]
        except (KeyError, TypeError, ValueError):
            raise self.server.bad_response(answer) from None


@dataclass(frozen=True)
class RewardManager:
    weights: dict[str, float]  # by the name that each reward is logged under
    functions: RewardFunctions | None
    panels: Sequence[tuple[RewardModels, list[str]]]  # each with the names of its models
    format: ReplyFormat  # the policy's

    @classmethod
    def build(
        cls,
        rewards: RewardSettings,
        servers: SideServerSettings,
        template: ChatTemplate,
        functions: RewardFunctions | None,
        loaded: RewardModels | None,
    ) -> "RewardManager":
        names = rewards.names
        models = list(zip(rewards.reward_model, names[len(rewards.reward_funcs) :], strict=True))
        panels: list[tuple[RewardModels, list[str]]] = []
        if loaded:
            panels.append((loaded, [name for given, name in models if not is_url(given)]))
        for url, name in (model for model in models if is_url(model[0])):
            server = ExternalServer("reward", url, servers.server_timeout, servers.server_api_key)
            panels.append((RewardServer(server, template), [name]))
        weights = dict(zip(names, rewards.reward_weights or [1.0] * len(names), strict=True))
        return cls(weights, functions, panels, find_reply_format(template))

    def score(self, groups: TrajectoryGroups, step: int) -> None:
        """Each attempt gets its rewards, or a failure."""
        groups = without_failed(groups)
        if not (self.weights and (attempts := flatten(groups))):
            return
        chats = [
            Chat(each.example.messages + list(map(self._plain, each.turns)), each.example.tools)
            for each in attempts
        ]
        with ThreadPoolExecutor(len(self.panels) + 1) as threads:
            asked = [threads.submit(panel.score, chats) for panel, _ in self.panels]
            if self.functions:
                self.functions.score(groups, step)
        for (_, names), scoring in zip(self.panels, asked, strict=True):
            for attempt, scores in zip(attempts, scoring.result(), strict=True):
                attempt.rewards.update(zip(names, (s.value for s in scores), strict=True))
                earlier = attempt.metrics.get("reward_truncated")
                was_cut = earlier or any(s.truncated for s in scores)
                attempt.metrics["reward_truncated"] = float(was_cut)
        for attempt in attempts:
            self._add_up(attempt)

    def _plain(self, turn: Message) -> Message:
        """Without channel markers such as gpt-oss's, which a reward model would read as text."""
        if not self.format.before_content or turn["role"] != "assistant" or "tool_calls" in turn:
            return turn
        reply = ReplyReader(self.format, []).read(turn["content"], is_last=True)
        reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        return {"role": "assistant", "content": reply.content} | reasoning

    def _add_up(self, attempt: Trajectory) -> None:
        given = {name: v for name in self.weights if (v := attempt.rewards.get(name)) is not None}
        if unsound := [name for name, value in given.items() if not math.isfinite(value)]:
            attempt.failure = f"The reward {unsound[0]} gave {given[unsound[0]]}."
            attempt.rewards |= dict.fromkeys(unsound)
        elif not given:
            attempt.failure = attempt.failure or "Every reward gave None."
        if not attempt.failure:
            attempt.reward = sum(self.weights[name] * value for name, value in given.items())
