"""Calling a user's `agent`, inside an episode's process."""

import inspect
import json
import os
from dataclasses import dataclass, field
from typing import Any

from raytune_llm.data.groups import Example, Message
from raytune_llm.data.images.image import Image
from raytune_llm.environments.host import Host
from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import awaited
from raytune_llm.rewards.pictures import as_data_uri

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    """Where an `agent` reaches the model that is trained. It lasts for one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


def check_agent(reference: str, host: Host) -> None:
    try:
        inspect.signature(host.get(reference)).bind(None, None)
    except TypeError:
        raise UserError(f"The agent {reference} must take two arguments: row, endpoint.") from None


def run_agent(reference: str, row: Example, endpoint: Endpoint, host: Host) -> float:
    _bypass_proxies()
    given = {"messages": list(map(_as_sent, row.messages)), "tools": row.tools}
    reward = awaited(host.get(reference)(row.columns | given, endpoint))
    if not hasattr(reward, "__float__"):
        raise TypeError(f"An agent must return its reward, a number, and not {reward!r:.200}.")
    return float(reward)


def _as_sent(message: Message) -> Message:
    """As JSON that a client can send: a call's arguments are text, and images are data URIs."""
    sent = json.loads(json.dumps(message, default=_image_uri))
    for call in sent.get("tool_calls", []):
        function = call["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return sent


def _image_uri(image: Any) -> str:
    return as_data_uri(image.read() if isinstance(image, Image) else image)


def _bypass_proxies() -> None:
    """HTTP clients send even a request for this machine, with its key, to a proxy that is set."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        hosts = f"{hosts},{HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
