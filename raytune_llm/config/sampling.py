"""The settings of the sampler, and of answers that are written outside training."""

from dataclasses import dataclass
from typing import Any, Literal

from raytune_llm.config.option import Unused, changed, is_installed, option
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    infer_backend: Literal["huggingface", "vllm"] = option(
        "huggingface",
        help="The engine: our own, on transformers' models, or vLLM.",
        aliases=dict.fromkeys(("hf", "pt", "transformers"), "huggingface"),
    )
    max_num_seqs: int | None = option(
        None, help="Answers that a replica writes at once (default: 64, on a GPU 256).", ge=1
    )
    prefill_chunk_size: int | None = option(
        None, help="Tokens in a sampler's forward pass (default: 512, on a GPU 4,096).", ge=1
    )
    kv_cache_tokens: int | None = option(
        None,
        help="The size of a replica's KV cache (default: 2 GiB, or half of its free GPU memory).",
        ge=2,
    )
    cuda_graphs: bool = option(
        False, help="Decode through CUDA graphs in our own engine. Not yet run on a GPU."
    )
    vllm_config: dict[str, Any] = option({}, help="More of vLLM's engine arguments.")

    def sequences(self, is_gpu: bool) -> int:
        return self.max_num_seqs or (256 if is_gpu else 64)

    def chunk(self, is_gpu: bool) -> int:
        return self.prefill_chunk_size or (4096 if is_gpu else 512)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """What a request leaves unsaid comes from these, else from the model's generation config."""

    max_new_tokens: int = option(1024, help="The most tokens in an answer.", ge=1)
    do_sample: bool | None = option(None, help="If false, take the likeliest token.")
    temperature: float | None = option(None, help="Divides the logits; 0 is greedy.", ge=0)
    top_p: float | None = option(None, help="Sample from this much probability.", gt=0, le=1)
    top_k: int | None = option(None, help="Sample from this many tokens; 0 is all.", ge=0)
    repetition_penalty: float | None = option(
        None, help="Above 1, makes the tokens so far less likely.", gt=0
    )
    num_beams: int = option(
        1, help="Above 1, greedy answers come from a beam search, one at a time.", ge=1, le=64
    )
    length_penalty: float = option(1.0, help="The power of a beam's length in its score.")


def check_sampler(sampler: SamplerSettings) -> Unused:
    if sampler.infer_backend != "vllm":
        return dict.fromkeys(changed(sampler, "vllm_"), "`infer_backend` is not vllm")
    if not is_installed("vllm"):
        raise UserError("`infer_backend: vllm` needs the package vllm. Run: pip install vllm")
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
