"""Settings of the generation engine, and of sampling outside training."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from raytune_llm.config.option import Unused, changed, option, require_package
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    infer_backend: Literal["huggingface", "vllm"] = option(
        "huggingface",
        help="Generation engine: the built-in one, on transformers' models, or vLLM.",
        aliases=dict.fromkeys(("hf", "pt", "transformers"), "huggingface"),
    )
    max_num_seqs: int | None = option(
        None,
        help="Maximum sequences that a replica generates at once (default: 64, on a GPU 256).",
        ge=1,
    )
    prefill_chunk_size: int | None = option(
        None,
        help="Maximum tokens in one forward pass of the sampler (default: 512, on a GPU 4,096).",
        ge=1,
    )
    kv_cache_tokens: int | None = option(
        None,
        help="Size of a replica's KV cache, in tokens (default: what fits in 2 GiB, or in the GPU "
        "memory that its weights and activations leave, beside a hybrid's recurrent states).",
        ge=2,
    )
    cuda_graphs: bool | None = option(
        None,
        help="Decode with CUDA graphs in the built-in engine (default: on a GPU, if the model "
        "allows it).",
    )
    vllm_config: dict[str, Any] = option({}, help="Extra arguments of the vLLM engine.")

    def sequences(self, is_gpu: bool) -> int:
        return self.max_num_seqs or (256 if is_gpu else 64)

    def chunk(self, is_gpu: bool) -> int:
        return self.prefill_chunk_size or (4096 if is_gpu else 512)


class SleepLevel(Enum):
    """What a sampler frees on its GPU between rollouts."""

    AWAKE = auto()  # nothing: `sleep_level: 0`
    CACHE = auto()  # the KV cache: the default
    OFFLOAD = auto()  # also the weights, which wait in host memory: `sleep_level: 1`
    DISCARD = auto()  # likewise, but it may drop those that each step sends it: `sleep_level: 2`

    @property
    def frees_cache(self) -> bool:
        return self is not SleepLevel.AWAKE

    @property
    def frees_weights(self) -> bool:
        return self in (SleepLevel.OFFLOAD, SleepLevel.DISCARD)


class Offloading(NamedTuple):
    """What leaves a GPU that the trainer shares, and when: `OnlineConfig.offloading`."""

    sampler: SleepLevel = SleepLevel.AWAKE  # at all times but while it samples
    model: bool = False  # the trainer's weights, while the sampler samples
    optimizer: bool = False  # its master weights and optimiser state, likewise
    teacher: bool = False  # the teacher's weights, at all times but during its passes

    @property
    def waits_for_replicas(self) -> bool:
        """Whether the trainer loads only once they sleep, since both may not fit at once."""
        return self.sampler.frees_weights or self.model or self.optimizer or self.teacher


@dataclass(frozen=True, kw_only=True)
class OffloadSettings:
    sleep_level: int | None = option(
        None,
        help="What a sampler that shares its GPU frees between rollouts. 0 is nothing; 1 and 2 are "
        "its KV cache and its weights (default: its KV cache).",
        ge=0,
        le=2,
    )
    offload_model: bool = option(
        False, help="Move the trainer's weights to host memory while the sampler runs."
    )
    offload_optimizer: bool = option(
        False, help="Move the optimiser state to host memory while the sampler runs."
    )

    @property
    def level(self) -> SleepLevel:
        by_number = SleepLevel.AWAKE, SleepLevel.OFFLOAD, SleepLevel.DISCARD
        return SleepLevel.CACHE if self.sleep_level is None else by_number[self.sleep_level]


FILLS_CONTEXT = 2**31 - 1  # `max_new_tokens` in `serve` and `chat`, unless it is set


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """Defaults for a request. What is unset here comes from the model's generation config."""

    max_new_tokens: int = option(
        1024,
        help="Maximum tokens in a completion. If it is not set, `serve` and `chat` go on to the "
        "end of the context.",
        ge=1,
    )
    do_sample: bool | None = option(None, help="Whether to sample. If false, decode greedily.")
    temperature: float | None = option(
        None, help="Sampling temperature, which divides the logits; 0 is greedy.", ge=0
    )
    top_p: float | None = option(
        None,
        help="Nucleus sampling: keep the likeliest tokens up to this total probability.",
        gt=0,
        le=1,
    )
    top_k: int | None = option(
        None, help="Sample from only this many of the likeliest tokens; 0 keeps all.", ge=0
    )
    repetition_penalty: float | None = option(
        None,
        help="Repetition penalty. Above 1, tokens that have appeared become less likely.",
        gt=0,
    )
    num_beams: int = option(
        1,
        help="Beam width. Above 1, greedy decoding becomes beam search, one request at a time.",
        ge=1,
        le=64,
    )
    length_penalty: float = option(1.0, help="Exponent of the sequence length in a beam's score.")


def check_sampler(sampler: SamplerSettings) -> Unused:
    if sampler.infer_backend != "vllm":
        return dict.fromkeys(changed(sampler, "vllm_"), "`infer_backend` is not vllm")
    require_package("vllm", "`infer_backend: vllm`", "vllm")
    unused = dict.fromkeys(changed(sampler, "kv_"), "vLLM sizes its own cache")
    return unused | dict.fromkeys(changed(sampler, "cuda_"), "vLLM captures its own graphs")


def check_generation(generation: GenerationSettings) -> Unused:
    unused: Unused = {}
    sampling = changed(generation, "temperature", "top_")
    if generation.num_beams == 1:
        unused |= dict.fromkeys(changed(generation, "length_"), "`num_beams` is 1")
    elif generation.do_sample or (sampling and generation.do_sample is None):
        raise UserError("A beam search does not sample. Set `do_sample: false`, or `num_beams: 1`.")
    if generation.do_sample is False:
        unused |= dict.fromkeys(sampling, "`do_sample` is false")
    return unused
