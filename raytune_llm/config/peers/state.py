"""A translation in progress: the keys so far, and what the user will be told about them."""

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
    own: Collection[str]  # the options of the target config
    stage: str | None  # None outside training
    keys: Keys = field(default_factory=dict)
    original_names: dict[str, str] = field(default_factory=dict)  # each key as the user wrote it
    from_peer: set[str] = field(default_factory=set)  # keys from a layer written for a peer
    is_swift: bool = False  # whether any layer was written for ms-swift
    is_trl: bool = False  # or for TRL
    is_verl: bool = False

    changes: list[str] = field(default_factory=list)
    redundant: list[str] = field(default_factory=list)  # they ask for what happens anyway
    ignored: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def name(self, key: str) -> str:
        """The key as the user wrote it."""
        return self.original_names.get(key, key)

    def is_on(self, key: str) -> bool:
        return not is_off(self.keys.get(key))

    def put(self, key: str, value: Any, cause: str) -> None:
        """Sets a key and reports that. The value is logged, so it must not be a secret."""
        self.keys[key] = value
        self.changes.append(f"{cause} -> {key}: {as_written(value)}")

    def drop(self, key: str, reason: str) -> None:
        """Removes a key, with a warning that it has no effect."""
        if key in self.keys:
            del self.keys[key]
            self.ignored[self.name(key)] = reason

    def skip(self, key: str) -> None:
        """Removes a key that asks for what happens anyway."""
        del self.keys[key]
        self.redundant.append(self.name(key))

    def refuse(self, key: str, advice: str) -> None:
        self.keys.pop(key, None)
        self.errors.append(f"`{self.name(key)}` cannot be used as given. {advice}")

    def apply_refusal(self, key: str, refusal: Refusal) -> None:
        """Skips the key if the refusal accepts its value, and refuses it otherwise."""
        if refusal.allows(self.keys[key]):
            self.skip(key)
        else:
            self.refuse(key, refusal.advice)

    def finish(self) -> Keys:
        """Raises the errors, logs the changes, and returns the translated keys."""
        if self.errors:
            raise UserError("\n".join(self.errors))
        renamed = [key for key in self.keys if self.name(key) not in (key, "bf16", "fp16")]
        lines = [f"{self.name(key)} -> {self._shown(key)}" for key in renamed] + self.changes
        if self.redundant:
            lines.append(f"already so here: {', '.join(self.redundant)}")
        if lines:
            peer = "verl" if self.is_verl else "TRL" if self.is_trl else "LLaMA-Factory or ms-swift"
            log.info("Translated from %s:\n  %s", peer, "\n  ".join(lines))
        warn_of_unused(self.ignored)
        return self.keys

    def _shown(self, key: str) -> str:
        """Only a boolean's value is shown, as it may be inverted. Others may be long, or secret."""
        value = self.keys[key]
        return f"{key}: {as_written(value)}" if isinstance(value, bool) else key


def as_written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(as_written, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
