"""An episode in which the model calls `tools` and an environment's methods, until it calls none."""

from dataclasses import dataclass
from functools import partial
from itertools import count

from raytune_llm.data.chat.images import images_of
from raytune_llm.data.groups import Call, Message
from raytune_llm.data.toolset import ENVIRONMENT
from raytune_llm.environments.probe import Probe
from raytune_llm.environments.processes import EpisodeFailed, Timeout
from raytune_llm.environments.tools import (
    Toolbox,
    ToolResult,
    longest_text,
    own_reward,
    score_live,
    shortened,
)
from raytune_llm.errors import BadRow
from raytune_llm.rewards.functions import RewardFunctions
from raytune_llm.rewards.pictures import text_only
from raytune_llm.rewards.trajectory import Trajectory
from raytune_llm.rl.episodes import LiveEpisode
from raytune_llm.rl.turns import Turns

_COUNTED = ("call", "failure", "truncation")  # `rollout_metrics` divides the others by the first
_CHARACTERS_PER_TOKEN = 16  # few texts have more, so a longer output need not even be tokenised


@dataclass(frozen=True)
class ToolPlayer:
    turns: Turns
    probe: Probe
    functions: RewardFunctions | None

    @property
    def code(self) -> list[str]:
        return [*self.turns.config.turns.code, *self._live_rewards.values()]

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(self.probe.reward_names.values()))

    async def play(self, episode: LiveEpisode) -> None:
        trajectory, toolset = episode.trajectory, self.probe.toolset
        assert toolset
        trajectory.metrics |= {f"tools/{name}_frequency": 0.0 for name in _COUNTED}
        environment = toolset.environment_of(trajectory.example.columns)
        try:
            if toolset.has_environments:
                await self._reset(episode, environment)
            await self._take_turns(episode)
        except BadRow as error:
            cause = f"The output of a tool or of `reset` cannot be used ({error.reason})"
            raise EpisodeFailed(f"{cause}: {error.detail}.") from None
        await self._score(episode, environment)

    async def _reset(self, episode: LiveEpisode, environment: str | None) -> None:
        row = episode.trajectory.example
        arguments = {"prompt": text_only(row.messages)} | row.columns
        if environment is not None:
            del arguments[ENVIRONMENT]
        call = partial(self._toolbox.reset, environment, arguments, images_of(row.messages))
        observation = await episode.process.call(call, "The environment's `reset`", self._timeout)
        if observation and not self.turns.add_observation(episode.trajectory, observation):
            raise EpisodeFailed(
                "The observation from `reset` leaves no room for a completion. Raise `cutoff_len`."
            )

    async def _take_turns(self, episode: LiveEpisode) -> None:
        trajectory, turns = episode.trajectory, self.turns
        for turn in count(1):
            request = turns.request(trajectory, episode.seed_of(turn))
            turns.add_sample(trajectory, await episode.sample(request))
            calls = trajectory.turns[-1].get("tool_calls")
            if not calls or trajectory.is_truncated or turn == turns.config.turns.turn_limit:
                return
            if not (turns.room_for_reply(trajectory) and await self._call_tools(episode, calls)):
                trajectory.is_truncated = True
                return

    async def _call_tools(self, episode: LiveEpisode, calls: list[Call]) -> bool:
        """False if not even the shortest form of their results fits."""
        trajectory, metrics = episode.trajectory, episode.trajectory.metrics
        metrics["tools/call_frequency"] += len(calls)
        most_characters = self.turns.max_length * _CHARACTERS_PER_TOKEN
        run = partial(self._toolbox.call, calls, most_characters)
        results = await episode.process.call(run, "A tool", self._timeout)
        fitted = self._add_results(trajectory, calls, results)
        metrics["tools/failure_frequency"] += sum(each.has_failed for each in results)
        metrics["tools/truncation_frequency"] += sum(
            not fitted or each.is_shortened for each in fitted or results
        )
        return bool(fitted)

    def _add_results(
        self, trajectory: Trajectory, calls: list[Call], results: list[ToolResult]
    ) -> list[ToolResult] | None:
        """As they were added. If they must be shortened, later results are left half the room."""
        turns, fitted = self.turns, results
        most_tokens = room = turns.room_for_reply(trajectory)
        characters = max(longest_text(each.content) for each in results)
        while True:
            reply = turns.encode_reply(trajectory, list(map(_as_message, calls, fitted)))
            if len(reply.ids) <= (most_tokens if characters else room):
                return fitted if turns.add_encoded(trajectory, reply) else None
            if not characters:
                return None
            most_tokens = room // 2
            characters = int(0.9 * characters * most_tokens / len(reply.ids))
            fitted = [_shortened(each, characters) for each in results]

    async def _score(self, episode: LiveEpisode, environment: str | None) -> None:
        """The rewards that need the environment, which is closed after this."""
        trajectory, process = episode.trajectory, episode.process
        timeout = Timeout(self.turns.config.rewards.reward_timeout, "reward_timeout")
        if name := self.probe.reward_names.get(environment):
            trajectory.rewards[name] = await process.call(own_reward, f"{name}.get_reward", timeout)
        for name, reference in self._live_rewards.items():
            assert self.functions
            call = self.functions.make_call(name, [trajectory], episode.step, False)
            result = await process.call(partial(score_live, reference, call), reference, timeout)
            self.functions.record(name, [trajectory], result)

    @property
    def _live_rewards(self) -> dict[str, str]:
        """The reference of each reward function that reads `environments`, by its name."""
        rewards, live = self.turns.config.rewards, self.functions.live if self.functions else ()
        named = zip(rewards.names, rewards.reward_funcs, strict=False)
        return {name: reference for name, reference in named if name in live}

    @property
    def _toolbox(self) -> Toolbox:
        settings = self.turns.config.turns
        return Toolbox(settings.tools, settings.environment_factory, settings.tool_timeout)

    @property
    def _timeout(self) -> Timeout:
        return Timeout(self.turns.config.turns.tool_timeout, "tool_timeout")


def _as_message(call: Call, result: ToolResult) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "content": result.content}


def _shortened(result: ToolResult, characters: int) -> ToolResult:
    content = shortened(result.content, characters)
    return result if content == result.content else ToolResult(content, result.has_failed, True)
