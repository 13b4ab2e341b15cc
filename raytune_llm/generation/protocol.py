"""What is asked of a sampler, wherever it runs, and of the engine inside one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from raytune_llm.models.model import Weights

INITIAL_VERSION = 0  # the version of the weights that a sampler starts with


class ServedAdapter(NamedTuple):
    """A LoRA that a request brings along, so that no sampler needs to be told of it beforehand."""

    id: str  # never given to other weights
    fetch: Callable[[], bytes]  # what `mixed_lora.pack` made


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the answer, as in transformers
    presence_penalty: float = 0.0  # these two over the answer, as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_beams: int = 1
    length_penalty: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    adapter: ServedAdapter | None = None

    # Log-probs come before penalties, top-k and top-p. The trainer scores them at the temperature.
    tempered: bool = True
    top_log_probs: int = 0
    prompt_log_probs: int | None = None  # score the prompt, with this many rivals for each token
    continues_text: bool = False  # the answer's text keeps a space that joins it to the prompt's
    kept_special_ids: frozenset[int] = frozenset()  # the special tokens that the text keeps

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow


class PromptLogProb(NamedTuple):
    """How a token stood among all that could have come."""

    log_prob: float
    rank: int  # 1 for the likeliest
    best: dict[int, float]  # the likeliest ids, in order, with their log-probs


@dataclass
class Sample:
    """An answer, or the next piece of one."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)
    best: list[dict[int, float]] = field(default_factory=list)  # if `top_log_probs` asks for them
    text: str = ""  # without the stop token or the stop string
    text_lengths: list[int] = field(
        default_factory=list
    )  # the characters that each token completed
    prompt_log_probs: list[PromptLogProb] = field(default_factory=list)  # from the second token on
    cached_tokens: int = 0  # tokens of the prompt that came from the cache
    finish: Literal["stop", "length", "error"] | None = None
    error: Exception | None = None  # a UserError if the request is to blame

    @classmethod
    def failed(cls, error: Exception) -> "Sample":
        return cls(finish="error", error=error)

    @property
    def stopped(self) -> bool:
        return self.finish == "stop"

    def extend(self, piece: "Sample") -> None:
        self.ids += piece.ids
        self.log_probs += piece.log_probs
        self.best += piece.best
        self.text += piece.text
        self.text_lengths += piece.text_lengths
        self.prompt_log_probs += piece.prompt_log_probs
        self.cached_tokens += piece.cached_tokens
        self.finish, self.error = piece.finish, piece.error


def join_deltas(pieces: Iterable[tuple[int, Sample]]) -> dict[int, Sample]:
    """Each request's pieces as one, in the order of the requests."""
    samples: dict[int, Sample] = {}
    for index, piece in pieces:
        samples.setdefault(index, Sample()).extend(piece)
    return dict(sorted(samples.items()))


def raise_errors(samples: list[Sample]) -> list[Sample]:
    """Raises the first error among them."""
    for sample in samples:
        if sample.error:
            raise sample.error
    return samples


def by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """The runs of requests that differ only in their seeds."""
    return [list(run) for _, run in groupby(requests, lambda each: replace(each, seed=None))]


class Sampler(Protocol):
    is_shared: bool  # by all workers, so that only the first need publish

    def publish(self, buckets: Iterable["Weights"]) -> int:
        """Take new values for some of the weights, a few at a time, and return their version.

        No one may be sampling meanwhile.
        """

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        """Answer every request from exactly that version of the weights."""


class Engine(Protocol):
    """It writes tokens for a request until that is removed. Only one thread calls it at a time."""

    limit: int  # the most tokens in a prompt with its answer
    vocabulary: int

    @property
    def waiting(self) -> int:
        """How many requests it has not yet taken into its batch."""

    def add(self, key: int, request: Request, turn: int) -> None:
        """Of those that wait, the lowest `turn` should come first."""

    def remove(self, key: int) -> None: ...

    def step(self) -> dict[int, Sample]:
        """New tokens by key, without text. Only an error sets `finish`."""

    def load(self, buckets: Iterable["Weights"]) -> None:
        """Called only while it has no request."""
