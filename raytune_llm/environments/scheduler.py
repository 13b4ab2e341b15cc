"""Calling a `multi_turn_scheduler`, inside an episode's process."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle

from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.images.image import Image
from raytune_llm.environments.host import Host
from raytune_llm.rewards.calls import InvalidFunction, awaited, unpickle_info
from raytune_llm.rewards.pictures import as_data_uri


@dataclass
class Episode:
    """What a `multi_turn_scheduler` is given after each of the model's turns.

    It returns None to end the episode, messages to reply with, or a text to write on in the
    model's own turn.
    """

    messages: list[Message]  # the last is the model's, with any `tool_calls`
    tools: list[Tool]
    columns: dict[str, Any]  # the row's other columns
    turn: int  # from 1
    is_last: bool  # no turn can follow, so the reply is not used
    info: dict[str, Any] = field(default_factory=dict)  # yours; rewards get it in `rollout_infos`
    image_files: list[Image] = field(default_factory=list, repr=False)

    @cached_property
    def images(self) -> list[Any]:
        """A PIL image for each `<image>` mark of the messages that show images, in order."""
        return [image.open() for image in self.image_files]


class TurnResult(NamedTuple):
    reply: list[Message] | str | None  # as `Episode` describes
    info: bytes  # `Episode.info`, pickled


def ask_scheduler(reference: str, episode: Episode, info: bytes, host: Host) -> TurnResult:
    """`info` travels pickled, since the worker cannot import the user's classes."""
    scheduler = host.get(reference)
    episode.info = unpickle_info(info)
    reply = awaited(scheduler(episode))
    reply = [reply] if isinstance(reply, dict) else reply
    if not isinstance(reply, list | str | None):
        raise InvalidFunction(f"must return messages, a text or None, and gave {reply!r:.200}")
    plain = json.loads(json.dumps(reply, default=as_data_uri))
    return TurnResult(plain, cloudpickle.dumps(episode.info))  # it may hold a notebook's class
