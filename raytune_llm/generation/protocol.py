"""Requests and samples, and the interfaces of a sampler and of the engine inside one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

from raytune_llm.config.sampling import SleepLevel

if TYPE_CHECKING:
    from raytune_llm.data.images.tokens import ImageToken
    from raytune_llm.models.model import Weights

# In one response of `serve`: its prompts' and its completions', top log-probs included.
MAX_LOG_PROBS = 2**20
INITIAL_VERSION = 0  # the version of the weights that a sampler starts with


class ServedAdapter(NamedTuple):
    """A LoRA that travels with a request, so that no sampler needs to be told of it beforehand."""

    id: str  # unique to these weights, since cached prefixes go by it
    fetch: Callable[[], bytes]  # returns the output of `lora.pack`


@dataclass(frozen=True)
class Request:
    """A prompt with its sampling parameters. It yields one completion."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy decoding
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the completion, as in transformers
    presence_penalty: float = 0.0  # these two over the completion, as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_beams: int = 1
    length_penalty: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    min_tokens: int = 0  # that come before any stop token or stop string counts
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences that the completion must not have
    keeps_stop: bool = False  # the text ends with the stop string, or the stop token's text
    adapter: ServedAdapter | None = None
    grammar: str | None = None  # that the completion must follow, in llguidance's Lark

    # Log-probs are always taken before penalties, top-k and top-p. If `tempered`, they are taken
    # after the temperature, as the trainer computes them.
    tempered: bool = True
    top_log_probs: int = 0  # how many of the likeliest tokens to report at each position
    prompt_log_probs: int | None = None  # also score the prompt, with this many top log-probs
    first_scored: int = 1  # the index where scoring starts; earlier tokens can come from the cache
    continues_text: bool = False  # keep a leading space that joins the text to the prompt's
    kept_special_ids: frozenset[int] = frozenset()  # the special tokens that the text keeps

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow


class PromptLogProb(NamedTuple):
    """The log-prob of one prompt token, and its rank in the vocabulary."""

    log_prob: float
    rank: int  # 1 for the likeliest
    top_log_probs: dict[int, float]  # by token id, the likeliest first


@dataclass
class Sample:
    """A whole completion or, in a stream, a delta: the tokens and text since the last one."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)  # if requested
    text: str = ""  # without the stop token or the stop string
    text_lengths: list[int] = field(default_factory=list)  # characters that each token added
    prompt_log_probs: list[PromptLogProb] = field(default_factory=list)  # from `first_scored` on
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    finish: Literal["stop", "length", "error"] | None = None
    error: Exception | None = None  # a UserError if the request is to blame

    @classmethod
    def failed(cls, error: Exception) -> "Sample":
        return cls(finish="error", error=error)

    @property
    def stopped(self) -> bool:
        return self.finish == "stop"

    def extend(self, delta: "Sample") -> None:
        self.ids += delta.ids
        self.log_probs += delta.log_probs
        self.top_log_probs += delta.top_log_probs
        self.text += delta.text
        self.text_lengths += delta.text_lengths
        self.prompt_log_probs += delta.prompt_log_probs
        self.cached_tokens += delta.cached_tokens
        self.finish, self.error = delta.finish, delta.error


def join_deltas(deltas: Iterable[tuple[int, Sample]]) -> dict[int, Sample]:
    """Joins a stream of (request index, delta) into one sample per index, sorted by index."""
    samples: dict[int, Sample] = {}
    for index, delta in deltas:
        samples.setdefault(index, Sample()).extend(delta)
    return dict(sorted(samples.items()))


def raise_errors(samples: list[Sample]) -> list[Sample]:
    """Returns the samples, unless one has an error: then it raises the first."""
    for sample in samples:
        if sample.error:
            raise sample.error
    return samples


def by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """Groups consecutive requests that differ only in their seeds."""
    return [list(run) for _, run in groupby(requests, lambda each: replace(each, seed=None))]


class Sampler(Protocol):
    """What a rollout samples from: in this process, in a deployment, or on an external server."""

    is_shared: bool  # by all workers, so only rank 0 needs to publish

    def publish(self, buckets: Iterable["Weights"]) -> int:
        """Loads new values for some of the weights, a bucket at a time, and returns their version.

        No one may be sampling meanwhile.
        """

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        """Completes every request with exactly that version of the weights."""

    def sleep(self) -> bool:
        """Frees GPU memory until the next `sample`. False if it is a sampler that never does.

        No one may be sampling. After `SleepLevel.DISCARD`, weights must be published again.
        """


@runtime_checkable
class AsyncSampler(Protocol):
    """A `Sampler` that episodes can wait for without a thread each."""

    async def sample_async(self, request: Request, version: int, session: str) -> Sample:
        """Cancelling it aborts the request. The requests of a `session` share a KV cache."""


class Engine(Protocol):
    """Generates tokens for a request until it is removed. Only one thread calls it at a time."""

    limit: int  # the maximum length of a prompt and its completion together
    vocab_size: int

    @property
    def waiting(self) -> int:
        """The number of requests that are not yet in the running batch."""

    def add(self, key: int, request: Request, priority: int, owner: int = 0) -> None:
        """Among waiting requests, the lowest `priority` should start first.

        Each `owner` should get an equal share of the engine. A later one has a higher number.
        """

    def prepare_image(self, token: "ImageToken") -> None:
        """Does ahead of `add` what an image needs of the CPU. Any thread may call this."""

    def remove(self, key: int) -> None: ...

    def check_health(self) -> None:
        """Raises if the engine has died since its last step. Any thread may call this."""

    def step(self) -> dict[int, Sample]:
        """One forward pass. Returns new tokens by key, with no text. Only errors set `finish`."""

    def load(self, buckets: Iterable["Weights"]) -> None:
        """Loads new weights. It is called only while the engine has no request, and maybe asleep.

        A sleeping engine takes back no more memory for this than it must, and never its KV cache.
        """

    def sleep(self, level: SleepLevel) -> None:
        """Frees GPU memory for other processes. The engine is awake, and has no request.

        The level is the one that it was built with. After `DISCARD`, `load` comes before `wake`.
        """

    def wake(self) -> None:
        """Undoes `sleep`, before the next `add`. The prefix cache starts empty."""
