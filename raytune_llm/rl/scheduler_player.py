"""An episode in which the user's `multi_turn_scheduler` replies to each of the model's turns."""

from dataclasses import dataclass
from functools import partial
from itertools import count

from raytune_llm.data.chat.images import images_of
from raytune_llm.environments.processes import EpisodeFailed, Timeout
from raytune_llm.environments.scheduler import Episode, TurnResult, ask_scheduler
from raytune_llm.errors import BadRow
from raytune_llm.rewards.pictures import text_only
from raytune_llm.rl.episodes import LiveEpisode
from raytune_llm.rl.turns import Turns


@dataclass(frozen=True)
class SchedulerPlayer:
    turns: Turns
    scheduler: str
    reward_names = ()

    @property
    def code(self) -> list[str]:
        return [self.scheduler]

    async def play(self, episode: LiveEpisode) -> None:
        trajectory, turns = episode.trajectory, self.turns
        for turn in count(1):
            request = turns.request(trajectory, episode.seed_of(turn))
            turns.add_sample(trajectory, await episode.sample(request))
            is_last = trajectory.is_truncated or turn == turns.config.turns.turn_limit
            reply, info = await self._ask(episode, turn, is_last)
            if is_last or not reply:
                trajectory.is_out_of_turns = bool(reply) and not trajectory.is_truncated
                break
            try:
                fits = turns.add_reply(trajectory, reply)
            except BadRow as error:
                cause = f"The scheduler's reply cannot be used ({error.reason}): {error.detail}."
                raise EpisodeFailed(cause) from None
            if not fits:  # that turn was the last after all, which the scheduler may need to know
                trajectory.is_truncated = True
                _, info = await self._ask(episode, turn, is_last=True)
                break
            trajectory.info = info
        trajectory.info = info

    async def _ask(self, episode: LiveEpisode, turn: int, is_last: bool) -> TurnResult:
        trajectory, row = episode.trajectory, episode.trajectory.example
        messages, images = text_only(trajectory.messages), images_of(trajectory.messages)
        seen = Episode(messages, row.tools, row.columns, turn, is_last, image_files=images)
        call = partial(ask_scheduler, self.scheduler, seen, trajectory.info)
        timeout = Timeout(self.turns.config.rewards.reward_timeout, "reward_timeout")
        return await episode.process.call(call, self.scheduler, timeout)
