"""Keys on their way into our spelling, and what the user is to be told about that."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from raytune_llm.config.inputs import Keys
from raytune_llm.config.option import warn_of_unused
from raytune_llm.config.peers.refused import Refusal
from raytune_llm.config.peers.values import is_off
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Translation:
    own: Collection[str]  # the keys of the config that it is to become
    stage: str | None  # none outside training
    keys: Keys = field(default_factory=dict)
    spelled: dict[str, str] = field(default_factory=dict)  # each key as the user wrote it
    of_peer: set[str] = field(default_factory=set)  # those from a layer that was written for a peer
    is_swift: bool = False  # whether any layer was written for ms-swift

    changes: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)  # they ask for what happens anyway
    idle: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def name(self, key: str) -> str:
        return self.spelled.get(key, key)

    def is_on(self, key: str) -> bool:
        return not is_off(self.keys.get(key))

    def put(self, key: str, value: Any, cause: str) -> None:
        """The value is shown, so it is never a secret."""
        self.keys[key] = value
        self.changes.append(f"{cause} -> {key}: {as_written(value)}")

    def drop(self, key: str, reason: str) -> None:
        if key in self.keys:
            del self.keys[key]
            self.idle[self.name(key)] = reason

    def skip(self, key: str) -> None:
        del self.keys[key]
        self.needless.append(self.name(key))

    def refuse(self, key: str, advice: str) -> None:
        self.keys.pop(key, None)
        self.errors.append(f"`{self.name(key)}` cannot be used as given. {advice}")

    def judge(self, key: str, refusal: Refusal) -> None:
        if refusal.allows(self.keys[key]):
            self.skip(key)
        else:
            self.refuse(key, refusal.advice)

    def finish(self) -> Keys:
        if self.errors:
            raise UserError("\n".join(self.errors))
        renamed = [key for key in self.keys if self.name(key) not in (key, "bf16", "fp16")]
        lines = [f"{self.name(key)} -> {self._shown(key)}" for key in renamed] + self.changes
        if self.needless:
            lines.append(f"already so here: {', '.join(self.needless)}")
        if lines:
            log.info("Translated from LLaMA-Factory or ms-swift:\n  %s", "\n  ".join(lines))
        warn_of_unused(self.idle)
        return self.keys

    def _shown(self, key: str) -> str:
        """A switch may have been turned round. Any other value may be long, or a secret."""
        value = self.keys[key]
        return f"{key}: {as_written(value)}" if isinstance(value, bool) else key


def as_written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(as_written, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
