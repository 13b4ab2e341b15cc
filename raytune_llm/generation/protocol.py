"""What is asked of a sampler, wherever it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from raytune_llm.models.model import Weights

AS_LOADED = 0  # the version of the weights that a sampler starts with


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None


class Sample(NamedTuple):
    ids: list[int]  # with the stop token, if one came
    # After the temperature and before top-k and top-p: the distribution that the trainer scores.
    log_probs: list[float]
    stopped: bool


class Sampler(Protocol):
    def publish(self, weights: "Weights") -> int:
        """Take new values for some of the weights, and return their version."""

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        """Answer every request from exactly that version of the weights."""
