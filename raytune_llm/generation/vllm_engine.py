"""vLLM as the sampler's engine.

It takes and returns token ids only, so templates, stop strings and text match our own engine's.
"""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings, SleepLevel
from raytune_llm.data.images.tokens import ImageToken, has_images
from raytune_llm.errors import UserError
from raytune_llm.generation.lora import (
    TrainedLora,
    pack,
    rank_of,
    read_factors,
    refuse_experts,
    write_adapter,
)
from raytune_llm.generation.protocol import PromptLogProb, Request, Sample
from raytune_llm.generation.vllm_arguments import check_for_vllm, engine_arguments
from raytune_llm.generation.vllm_process import VllmProcess
from raytune_llm.generation.vllm_weights import as_checkpoint
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import Weights
from raytune_llm.models.source import ModelSource

_MAX_IDLE_ADAPTERS = 8  # adapters that vLLM keeps with no request
_SHARED_PARAMETERS = ("top_p", "top_k", "min_p", "seed", "repetition_penalty")


class VllmEngine:
    def __init__(
        self,
        source: ModelSource,
        settings: SamplerSettings,
        hardware: Hardware,
        tuning: TuningSettings | None,
        min_length: int,
        sleep_level: SleepLevel = SleepLevel.AWAKE,
    ) -> None:
        check_for_vllm(source, tuning, min_length)
        self._trained = TrainedLora(source, tuning) if tuning and tuning.makes_adapter else None
        # In training, the adapters (or weights with them merged) arrive before the first request.
        fixed = [] if tuning else [read_factors(source, adapter) for adapter in source.adapters]
        for factors in fixed:
            refuse_experts(factors)
        rank = self._trained.rank if self._trained else rank_of(fixed)
        arguments = engine_arguments(source, settings, hardware, tuning, min_length, rank)
        self._folder, self._numbers = tempfile.TemporaryDirectory(), count(1)
        if not tuning:
            arguments |= _grammar_arguments(source, Path(self._folder.name, "tokenizer"))
        self._vllm = VllmProcess(arguments | {"enable_sleep_mode": sleep_level.frees_cache})
        weakref.finalize(self, self._vllm.close)
        self.limit = self._vllm.model_config.max_model_len
        self.vocab_size = self._vllm.model_config.get_vocab_size()

        self._source, self._max_rank = source, arguments.get("max_lora_rank", 0)
        self._requests: dict[int, Request] = {}
        self._unstarted: set[int] = set()
        self._temperature = 1.0  # that divides the logits before vLLM's sampler sees them
        self._loads, self._weights_sleep = 0, False
        self._next_lora: bytes | None = None  # the trained one, until a request needs it
        self._loras: dict[str, Any] = {}
        self._default_lora = self._add_lora(pack(fixed)) if fixed else None

    @property
    def waiting(self) -> int:
        return len(self._unstarted)

    def check_health(self) -> None:
        self._vllm.check_health()

    def prepare_image(self, token: ImageToken) -> None:
        """`add` refuses images."""

    def add(self, key: int, request: Request, priority: int, owner: int = 0) -> None:
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input

        if has_images(request.prompt):
            raise UserError("vLLM is sent only text. For images, leave `infer_backend` out.")
        self._set_temperature(request)
        lora = self._lora_of(request)
        # The salt keeps prefixes of older weights from being reused. A reset of the cache would
        # fail while an aborted request is still in a step.
        prompt = tokens_input(request.prompt, cache_salt=str(self._loads))
        try:
            parameters = _sampling_parameters(request, self._temperature)
            self._vllm.call("add_request", str(key), prompt, parameters, lora_request=lora)
        except VLLMValidationError as error:
            raise UserError(f"vLLM refuses the request: {error}") from None
        self._requests[key] = request
        self._unstarted.add(key)

    def remove(self, key: int) -> None:
        self._requests.pop(key, None)
        self._unstarted.discard(key)
        with suppress(RuntimeError):  # a dead engine has no requests, and `step` reports it
            self._vllm.call("abort_request", [str(key)])

    def step(self) -> dict[int, Sample]:
        outputs = {int(output.request_id): output for output in self._vllm.call("step")}
        return {
            key: self._to_delta(key, each) for key, each in outputs.items() if key in self._requests
        }

    def load(self, buckets: Iterable[Weights]) -> None:
        self._loads += 1
        if self._trained:
            self._next_lora = self._trained.pack(buckets)
            return
        if self._weights_sleep:
            self._vllm.call("wake_up", tags=["weights"])
            self._weights_sleep = False
        self._vllm.call_workers("start_weight_update")
        try:
            for packed in as_checkpoint(self._source, buckets):
                self._vllm.call_workers("update_weights", {"packed": packed})
        except Exception:
            with suppress(Exception):  # it is incomplete, but must end before another can start
                self._vllm.call_workers("finish_weight_update")
            raise
        self._vllm.call_workers("finish_weight_update")

    def sleep(self, level: SleepLevel) -> None:
        if level.frees_weights:  # a LoRA's base is never sent again, so it must be kept
            self._vllm.call("sleep", 2 if level is SleepLevel.DISCARD and not self._trained else 1)
            self._weights_sleep = True
        else:
            self._vllm.call("sleep", 0)  # which only pauses
            self._vllm.call("release_kv_cache_memory")

    def wake(self) -> None:
        self._vllm.call("wake_up")
        self._weights_sleep = False

    def _set_temperature(self, request: Request) -> None:
        """The temperature of log-probs is the whole engine's. A run's rollouts all have one."""
        wanted = request.temperature if request.tempered and not request.is_greedy else 1.0
        if wanted == self._temperature:
            return
        if self._requests:
            raise RuntimeError("vLLM gives log-probs at one temperature at a time.")
        self._vllm.call_workers("set_temperature", wanted)
        self._temperature = wanted

    def _lora_of(self, request: Request) -> Any:
        if self._next_lora:
            replaced, self._default_lora = self._default_lora, self._add_lora(self._next_lora)
            self._next_lora = None
            if replaced:
                self._remove_lora(replaced)
        if not (adapter := request.adapter):
            return self._default_lora
        if adapter.id not in self._loras:
            used = {each.adapter.id for each in self._requests.values() if each.adapter}
            for id in [id for id in self._loras if id not in used][:-_MAX_IDLE_ADAPTERS]:
                self._remove_lora(self._loras.pop(id))
            self._loras[adapter.id] = self._add_lora(adapter.fetch())
        return self._loras[adapter.id]

    def _add_lora(self, packed: bytes) -> Any:
        """vLLM reads an adapter from a folder, and keys its prefix cache by the adapter's name."""
        from vllm.lora.request import LoRARequest

        folder = Path(self._folder.name, str(number := next(self._numbers)))
        if (rank := write_adapter(packed, folder, self._source.base.name)) > self._max_rank:
            shutil.rmtree(folder)
            raise UserError(f"An adapter has rank {rank}. Raise `vllm_config.max_lora_rank`.")
        lora = LoRARequest(str(number), number, str(folder))
        self._vllm.call("add_lora", lora)  # a failure here costs one request; in a step, all
        return lora

    def _remove_lora(self, lora: Any) -> None:
        self._vllm.call("remove_lora", lora.lora_int_id)
        shutil.rmtree(lora.lora_path)

    def _to_delta(self, key: int, output: Any) -> Sample:
        request, (new,) = self._requests[key], output.outputs
        if new.finish_reason not in (None, "stop", "length"):
            return Sample.failed(RuntimeError(f"vLLM ended the completion: {new.finish_reason}."))
        ids, tables = list(new.token_ids), new.logprobs or []
        delta = Sample(ids, [table[id].logprob for id, table in zip(ids, tables, strict=True)])
        if any(map(math.isnan, delta.log_probs)):
            cause = "The model's output is not finite. Check its weights, or use a wider dtype."
            return Sample.failed(FloatingPointError(cause))
        if request.top_log_probs:
            delta.top_log_probs = [_top_log_probs(table, request.top_log_probs) for table in tables]
        if key in self._unstarted:
            self._unstarted.remove(key)
            delta.cached_tokens = output.num_cached_tokens or 0
        if output.prompt_logprobs:
            delta.prompt_log_probs = [
                PromptLogProb(
                    table[id].logprob,
                    table[id].rank,
                    _top_log_probs(table, request.prompt_log_probs),
                )
                for id, table in zip(request.prompt[1:], output.prompt_logprobs[1:], strict=True)
            ][request.first_scored - 1 :]
        return delta


def _grammar_arguments(source: ModelSource, folder: Path) -> dict[str, Any]:
    """vLLM needs a tokenizer for grammars alone. Ours may have tokens that the base's lacks."""
    own = source.tokenizer.load()
    plain = PreTrainedTokenizerFast(tokenizer_object=own.backend_tokenizer, eos_token=own.eos_token)
    plain.save_pretrained(folder)
    return {
        "skip_tokenizer_init": False,
        "tokenizer": str(folder),
        "tokenizer_mode": "hf",
        "structured_outputs_config": {"backend": "guidance"},
    }


def _sampling_parameters(request: Request, divisor: float) -> Any:
    """For logits that have already been divided by `divisor`."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    constraint = StructuredOutputsParams(grammar=request.grammar) if request.grammar else None
    return SamplingParams(
        **{name: getattr(request, name) for name in _SHARED_PARAMETERS},
        temperature=0.0 if request.is_greedy else request.temperature / divisor,
        presence_penalty=request.presence_penalty / divisor,
        frequency_penalty=request.frequency_penalty / divisor,
        logit_bias={id: bias / divisor for id, bias in request.logit_bias.items()} or None,
        max_tokens=max(request.max_new_tokens, 1),
        min_tokens=min(request.min_tokens, request.max_new_tokens),
        # vLLM fills this in from `bad_words` only if it has a tokenizer.
        _bad_words_token_ids=list(map(list, request.bad_words)) or None,
        stop_token_ids=list(request.stop_ids),
        ignore_eos=True,  # `stop_ids` decide
        logprobs=request.top_log_probs,
        prompt_logprobs=request.prompt_log_probs,
        structured_outputs=constraint,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _top_log_probs(table: dict[int, Any], count: int | None) -> dict[int, float]:
    ranked = sorted(table, key=lambda id: table[id].rank)[:count]
    return {id: table[id].logprob for id in ranked}
