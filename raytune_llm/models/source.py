"""`ModelSource`: a model's base, adapters, tokenizer and quantisation. It holds no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import transformers

from raytune_llm.config.model import ModelSettings, TuningSettings
from raytune_llm.data.chat.tokenizer import TokenizerSource, cause_of
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo
from raytune_llm.models.lineage import Adapter, fingerprint
from raytune_llm.models.origin import Origin


class Quantization(NamedTuple):
    """How bitsandbytes quantises the base."""

    bits: int
    type: str
    double: bool
    dtype: str | None = None  # of the weights that were quantised in training; rounding shifts them

    @property
    def format(self) -> tuple[int, str, bool]:
        return self.bits, self.type, self.double


@dataclass(frozen=True)
class ModelSource:
    name: str  # an absolute path or a hub id
    settings: ModelSettings
    base: Repo  # where the full weights are
    base_config: dict[str, Any]  # of its decoder
    base_labels: int | None  # the number of outputs, if the base is a sequence classifier
    stored_quantization: str | None  # the method of the base's own files, if it stays quantised
    adapters: tuple[Adapter, ...]
    tokenizer: TokenizerSource
    stage: str | None  # the stage that made it, if one of ours did
    config_changes: dict[str, Any]  # to the base's config, such as RoPE scaling
    quantization: Quantization | None  # applied while loading
    value_head: tuple[Repo, str] | None = None  # the file that makes it a reward model
    # The base is quantised so and then dequantised, since a merged adapter was trained on that.
    dequantized: Quantization | None = None
    dequantized_format: str | None = None  # the files' method, such as mxfp4, if loading undoes it
    uses_towers: bool = False  # if not, they are released as the model loads
    holds_fine_update: bool = False  # `export` chose float32 to keep a small update
    is_sampled_outside: bool = False  # by vLLM or a rollout server, while it is trained
    # PEFT's arguments that chose the targets of a run that is resumed, in place of today's rules.
    recorded_targets: dict[str, Any] | None = None

    @property
    def labels(self) -> int | None:
        """Its number of outputs, if it is a sequence classifier."""
        return self.base_labels or (
            1 if self.value_head or any(a.scores for a in self.adapters) else None
        )

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.stored_quantization)

    @property
    def stored_dtype(self) -> str:
        usual = "bfloat16" if self.dequantized_format else "float32"
        return self.base_config.get("dtype") or usual

    @cached_property
    def positions(self) -> int | None:
        """The longest sequence that it takes. Dynamic RoPE keeps the unscaled one in its config."""
        config = self.base_config | self.config_changes
        rope, positions = config.get("rope_parameters") or {}, config.get("max_position_embeddings")
        rope = rope.get("full_attention") or rope
        is_dynamic = positions and rope.get("rope_type") == "dynamic"
        return int(positions * rope["factor"]) if is_dynamic else positions

    def continues_adapter(self, tuning: TuningSettings) -> bool:
        return bool(self.adapters) and tuning.makes_adapter and not tuning.create_new_adapter

    def seeing_with(self, processor: ProcessorSource | None) -> "ModelSource":
        """For a model that reads another's token ids, whose images that processor has sized."""
        tokenizer = replace(self.tokenizer, processor=processor)
        return replace(self, tokenizer=tokenizer, uses_towers=True)

    def load_config(self) -> Any:
        config = load_config(self.base, self.settings)
        config.get_text_config().update(self.config_changes)
        return config

    def for_merging(self) -> "ModelSource":
        """With the base dequantised, since nothing can be merged into quantised weights."""
        return replace(self, quantization=None, dequantized=self.quantization or self.dequantized)

    def changes_base(self, merged: Sequence[Adapter]) -> bool:
        """Whether an adapter on top of `merged` needs more than the base's own files."""
        return bool(merged or self.config_changes or self.dequantized)

    def adapter_caveat(self, merged: Sequence[Adapter]) -> str:
        """A paragraph for the model card of such an adapter, if it needs one."""
        if self.changes_base(merged):
            return (
                "\n\nThis adapter was trained on a changed base, which `origin.json` describes. "
                "Plain PEFT refuses it, so run `raytune-llm export` to use it elsewhere."
            )
        if self.quantization:
            spared = ", but for its vision tower and projector" * self.uses_towers
            return (
                f"\n\nThis adapter was trained on a base in {self.quantization.bits} bits{spared}. "
                "Load that as `origin.json` describes, or run `raytune-llm export`."
            )
        if self.dequantized_format:
            return (
                f"\n\nThe base is stored as {self.dequantized_format}, and the adapter was trained "
                "on its dequantised weights. Load it with `dequantize=True` in its "
                "`quantization_config`, or run `raytune-llm export`."
            )
        return ""

    def as_origin(self, stage: str | None, merged_adapters: int, dtype: str) -> Origin:
        base = {"name": self.base.name, "hub": self.base.hub, "revision": self.base.revision}
        base["fingerprint"] = fingerprint(self.base)
        quantization = None
        if used := self.quantization or self.dequantized:
            quantization = used._asdict() | {"dtype": used.dtype or dtype}
            quantization["dequantized"] = self.quantization is None
        return Origin(stage, base, merged_adapters, self.config_changes, quantization)


def load_config(repo: Repo, settings: ModelSettings) -> Any:
    location = repo.location()
    try:
        return transformers.AutoConfig.from_pretrained(
            location, trust_remote_code=settings.trust_remote_code, **repo.options
        )
    except Exception as error:  # a damaged file can raise nearly anything
        advice = "Give a folder that holds config.json, or an id that you can download"
        if "gated" in str(error):
            advice = "It is gated: accept its terms on the hub, and set `hf_hub_token` or HF_TOKEN"
        raise UserError(f"Cannot open the model {repo}. {advice}.\n  {cause_of(error)}") from None
