"""Noticing that a worker stands still, and which one the others are waiting for.

A thread in each worker looks at where the training thread is, so the loop reports nothing itself.
"""

import os
import socket
import sys
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

_COLLECTIVES = ("torch/distributed/", "deepspeed/comm/")
_PLUMBING = ("/ray/", "/threading.py", "/concurrent/")


class Sign(NamedTuple):
    rank: int
    process: str
    place: str
    stack: int  # it changes whenever the thread moves
    is_waiting: bool  # for other workers


def sign_of(thread: int, rank: int) -> Sign:
    frame = sys._current_frames()[thread]
    stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
    telling = (at for at in stack if not any(part in at[0] for part in _PLUMBING))
    file, line = next(telling, stack[0])
    return Sign(
        rank,
        f"pid {os.getpid()} on {socket.gethostname()}",
        f"{file}, line {line}",
        hash((id(frame), *stack)),
        any(part in file for part in _COLLECTIVES),
    )


@dataclass
class _Seen:
    sign: Sign
    heard: float
    moved: float


@dataclass
class Stalls:
    timeout: float
    _seen: dict[int, _Seen] = field(default_factory=dict)

    def see(self, sign: Sign, now: float) -> None:
        last = self._seen.get(sign.rank)
        is_still = last and last.sign.stack == sign.stack
        self._seen[sign.rank] = _Seen(sign, now, last.moved if last and is_still else now)

    def see_progress(self, now: float) -> None:
        for seen in self._seen.values():
            seen.moved = now

    def forget(self, rank: int) -> None:
        self._seen.pop(rank, None)

    def culprit(self, now: float) -> tuple[int, str] | None:
        """Its rank, and a sentence."""
        every = list(self._seen.values())
        still = [seen for seen in every if now - seen.moved > self.timeout]
        for seen in still:
            if now - seen.heard > self.timeout / 2:
                return self._named(seen.sign, "has given no sign of life")
        if any(now - seen.heard > self.timeout / 2 for seen in every):
            return None  # that one will be named shortly
        busy = [seen for seen in still if not seen.sign.is_waiting]
        if busy or (still and len(still) == len(every)):
            sign = (busy or still)[0].sign
            return self._named(sign, f"has stood still at {sign.place},")
        return None

    def _named(self, sign: Sign, state: str) -> tuple[int, str]:
        return sign.rank, f"Worker {sign.rank} ({sign.process}) {state} for {self.timeout:g} s."
