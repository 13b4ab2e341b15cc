"""Settings of loading the model, of the fine-tuning method and of the forward pass."""

import os
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

from raytune_llm.config.option import Unused, changed, option
from raytune_llm.errors import UserError

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
RopeType = Literal["linear", "dynamic", "yarn", "llama3"]
AttentionName = Literal["auto", "disabled", "sdpa", "fa2", "fa3"]
TunerName = Literal[
    "lora",
    "full",
    "freeze",
    "llamapro",
    "adalora",
    "vera",
    "oft",
    "boft",
    "fourierft",
    "ia3",
    "miss",
]
WHOLE_MODEL_TUNERS = ("full", "freeze", "llamapro")  # they save a model, and the others an adapter
LoraInit = Literal["default", "gaussian", "orthogonal", "pissa", "olora", "mica", "nora"]

# The options that each `finetuning_type` reads. Setting another method's gets a warning.
_ADAPTER_KEYS = {"lora_target", "additional_target", "peft_config", "create_new_adapter"}
_ADAPTER_KEYS |= {"use_llama_pro"}
_SOME_LAYERS = {"freeze_trainable_layers", "freeze_trainable_modules", "use_llama_pro"}
_LOW_RANK = {"lora_rank", "lora_alpha", "lora_dropout"}
TUNER_KEYS: dict[TunerName, set[str]] = {
    "full": {"lisa_activated_layers", "lisa_step_interval"},
    "freeze": _SOME_LAYERS | {"additional_target"},
    "llamapro": {"llamapro_num_new_blocks", "llamapro_num_groups", "additional_target"},
    "lora": _ADAPTER_KEYS | _LOW_RANK | {"use_rslora", "use_dora", "init_lora_weights"},
    "adalora": _ADAPTER_KEYS | _LOW_RANK,
    "vera": _ADAPTER_KEYS | {"lora_rank", "lora_dropout"},
    "oft": _ADAPTER_KEYS | {"oft_rank", "oft_block_size", "module_dropout"},
    "boft": _ADAPTER_KEYS | {"lora_dropout"},
    "fourierft": _ADAPTER_KEYS,
    "ia3": _ADAPTER_KEYS,
    "miss": _ADAPTER_KEYS | {"lora_rank", "lora_dropout"},
}


class VisionPart(Enum):
    """What an image passes before the language model. Each value is the key that freezes it."""

    TOWER = "freeze_vision_tower"
    PROJECTOR = "freeze_multi_modal_projector"

    @property
    def rate_key(self) -> str:
        return "vit_lr" if self is VisionPart.TOWER else "aligner_lr"


def uses_modelscope() -> bool:
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true")


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    model_revision: str | None = option(None, help="Branch, tag or commit of the model on its hub.")
    cache_dir: str | None = option(None, help="Folder that models are downloaded to.")
    hf_hub_token: str | None = option(
        None, help="Hugging Face access token (default: HF_TOKEN, or the saved login).", secret=True
    )
    ms_hub_token: str | None = option(
        None, help="ModelScope access token (default: MODELSCOPE_API_TOKEN).", secret=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(HubSettings):
    model_name_or_path: str = option(
        help="Model to load: a model folder, a run folder, a checkpoint, a hub id or a catalogue "
        "name.",
        min_length=1,
    )
    adapter_name_or_path: tuple[str, ...] = option(
        (), help="Adapters to load onto the model, applied in order."
    )
    torch_dtype: DtypeName = option(
        "auto",
        help="Compute precision. `auto` is bfloat16 where the hardware supports it natively.",
    )
    trust_remote_code: bool = option(
        False, help="Allow the Python code that comes with a model to run."
    )
    quantization_bit: int | None = option(
        None,
        help="Quantise the base model to 4 or 8 bits; 0 does not (default: as a run folder has "
        "it).",
    )
    quantization_type: Literal["nf4", "fp4"] = option(
        "nf4", help="Data type of 4-bit quantisation."
    )
    double_quantization: bool = option(
        True, help="With 4-bit quantisation, quantise the scales too."
    )
    rope_scaling: RopeType | None = option(
        None,
        help="RoPE scaling method that extends the context to `cutoff_len` (default: as a run "
        "folder has it).",
    )
    flash_attn: AttentionName = option(
        "auto",
        help="Attention kernel. `auto` is torch's FlashAttention where the device has it.",
        aliases={"true": "fa2", "false": "auto", "eager": "disabled"},
    )
    upcast_layernorm: bool = option(False, help="Compute normalisation layers in float32.")
    image_max_pixels: int | None = option(
        None,
        help="Most pixels that an image is resized to (default: the processor's own).",
        ge=1,
    )
    image_min_pixels: int | None = option(
        None,
        help="Fewest pixels that an image is resized to (default: the processor's own).",
        ge=1,
    )
    image_processor_kwargs: dict[str, Any] = option(
        {}, help="Other settings of the image processor, such as {do_image_splitting: false}."
    )

    def of_another(
        self,
        name: str,
        adapters: tuple[str, ...] = (),
        revision: str | None = None,
        bits: int | None = None,
    ) -> "ModelSettings":
        """Settings for a reward or reference model, with the same hub tokens and precision."""
        return replace(
            self,
            model_name_or_path=name,
            adapter_name_or_path=adapters,
            model_revision=revision,
            quantization_bit=bits,
            rope_scaling=None,
            image_processor_kwargs={},  # they are for one kind of processor
        )


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    finetuning_type: TunerName = option(
        "lora", help="Fine-tuning method: which weights are trained.", aliases={"bone": "miss"}
    )
    lora_rank: int | None = option(
        None, help="Rank of the adapter (default: 8; vera 256, miss 64).", ge=1
    )
    lora_alpha: int | None = option(
        None,
        help="LoRA alpha: the adapter's output is scaled by alpha / rank (default: twice the "
        "rank).",
        ge=1,
    )
    lora_dropout: float = option(
        0.0, help="Dropout probability on the adapter's input.", ge=0, lt=1
    )
    lora_target: tuple[str, ...] = option(
        ("all",),
        help="Names of the modules that get an adapter. `all` is the language model's linear "
        "layers and experts, without routers and the head, and `default` is the model family's "
        "usual set.",
        min_length=1,
    )
    additional_target: tuple[str, ...] = option(
        (), help="Further modules that are trained in full."
    )
    use_rslora: bool = option(
        False, help="Rank-stabilised LoRA: scale the adapter by alpha / sqrt(rank)."
    )
    use_dora: bool = option(
        False, help="DoRA: train each weight's magnitude separately from its direction."
    )
    init_lora_weights: LoraInit = option(
        "default", help="Initialisation of the LoRA matrices.", aliases={"true": "default"}
    )
    peft_config: dict[str, Any] = option(
        {},
        help="Extra arguments of the fine-tuning method's PEFT config, such as {n_frequency: 500}.",
    )
    create_new_adapter: bool = option(
        False,
        help="Merge the loaded adapters into the model and train a new one, instead of continuing.",
    )
    freeze_trainable_layers: int = option(
        2, help="With `finetuning_type: freeze`, train the last n layers, or for -n the first n."
    )
    freeze_trainable_modules: tuple[str, ...] = option(
        ("all",),
        help="With `finetuning_type: freeze`, the modules to train in each trained layer, such as "
        "mlp.",
        min_length=1,
    )
    use_llama_pro: bool = option(
        False,
        help="For a model that LLaMA-Pro has expanded already: tune only its added blocks, of "
        "which there are `freeze_trainable_layers`, at even intervals.",
    )
    llamapro_num_new_blocks: int = option(
        4, help="With `finetuning_type: llamapro`, the number of blocks to add and train.", ge=1
    )
    llamapro_num_groups: int | None = option(
        None,
        help="LLaMA-Pro: divide the layers into this many groups, and add an equal share of the "
        "blocks after each (default: one group for each block).",
        ge=1,
    )
    lisa_activated_layers: int = option(
        0,
        help="LISA: with `finetuning_type: full`, train only this many layers at a time, drawn at "
        "random; 0 trains all.",
        ge=0,
    )
    lisa_step_interval: int = option(
        20, help="Optimiser steps between LISA's draws of layers.", ge=1
    )
    oft_rank: int = option(
        0, help="Number of blocks in each OFT rotation; 0 leaves it to `oft_block_size`.", ge=0
    )
    oft_block_size: int | None = option(
        None, help="Width of each block of an OFT rotation (default: 32, without `oft_rank`).", ge=0
    )
    module_dropout: float = option(
        0.0, help="Probability that a block of an OFT rotation is skipped in training.", ge=0, lt=1
    )
    add_tokens: tuple[str, ...] = option(
        (), help="Tokens to add to the vocabulary, if they are new, and to train."
    )
    freeze_vision_tower: bool = option(
        True,
        help="Keep the vision tower fixed. If false, its linear layers get the adapter, or "
        "without one it is trained in full.",
    )
    freeze_multi_modal_projector: bool = option(
        True, help="Keep the projector between the vision tower and the language model fixed."
    )
    freeze_language_model: bool = option(
        False, help="Keep the language model fixed, and train only the vision tower or projector."
    )

    @property
    def unfrozen_vision_parts(self) -> list[VisionPart]:
        return [part for part in VisionPart if not getattr(self, part.value)]

    @property
    def makes_adapter(self) -> bool:
        return self.finetuning_type not in WHOLE_MODEL_TUNERS

    @property
    def block_size(self) -> int:
        """OFT's, or 0 if `oft_rank` decides it."""
        return 32 * (not self.oft_rank) if self.oft_block_size is None else self.oft_block_size

    @property
    def rank(self) -> int:
        return self.lora_rank or {"vera": 256, "miss": 64}.get(self.finetuning_type, 8)

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 2 * self.rank


@dataclass(frozen=True, kw_only=True)
class ForwardSettings:
    gradient_checkpointing: bool | None = option(
        None,
        help="Recompute activations in the backward pass to save memory (default: on a GPU, if "
        "the memory estimate says that it is needed).",
    )
    shift_attn: bool = option(False, help="Train with shifted sparse attention (S2-Attn).")
    neftune_noise_alpha: float = option(
        0.0, help="Scale of the NEFTune noise added to embeddings in training.", ge=0
    )
    router_aux_loss_coef: float = option(
        0.0, help="Weight of the load-balancing loss of a mixture of experts.", ge=0
    )
    enable_liger_kernel: bool = option(
        False, help="Use Liger's fused kernels for norms, MLPs and RoPE."
    )
    use_unsloth: bool = option(False, help="Let Unsloth load the model and add the LoRA adapter.")


def check_bits(config: Any) -> None:
    """Checks every `*quantization_bit` option of a config."""
    for section in vars(config).values():
        for key, bits in vars(section).items():
            if key.endswith("quantization_bit") and bits not in (None, 0, 4, 8):
                raise UserError(f"`{key}` cannot be {bits}. Give 4 or 8, or 0 for none.")


def check_tuning(tuning: TuningSettings) -> Unused:
    if tuning.add_tokens and tuning.finetuning_type not in ("lora", *WHOLE_MODEL_TUNERS):
        raise UserError("`add_tokens` needs a `finetuning_type` of lora, freeze, llamapro or full.")
    if tuning.finetuning_type == "freeze" and not tuning.freeze_trainable_layers:
        raise UserError("`freeze_trainable_layers` cannot be 0. Give n, or -n for the first n.")
    if tuning.use_dora and tuning.init_lora_weights == "mica":
        raise UserError("`use_dora` and `init_lora_weights: mica` exclude each other.")
    _check_own_keys(tuning)
    own = TUNER_KEYS[tuning.finetuning_type]
    if tuning.use_llama_pro and tuning.makes_adapter:
        own = own | {"freeze_trainable_layers"}
    of_others = set().union(*TUNER_KEYS.values()) - own
    keys = [key for key in changed(tuning) if key in of_others]
    idle = [] if tuning.lisa_activated_layers else changed(tuning, "lisa_")
    unused = dict.fromkeys(idle, "`lisa_activated_layers` is 0")
    unused |= _check_frozen_language_model(tuning)
    return unused | dict.fromkeys(keys, f"`finetuning_type` is {tuning.finetuning_type}")


def _check_frozen_language_model(tuning: TuningSettings) -> Unused:
    if not tuning.freeze_language_model:
        return {}
    if not tuning.unfrozen_vision_parts:
        raise UserError(
            "`freeze_language_model` leaves nothing to train. Set `freeze_vision_tower` or "
            "`freeze_multi_modal_projector` to false."
        )
    if tuning.lisa_activated_layers or tuning.finetuning_type == "llamapro":
        raise UserError(
            "LISA and LLaMA-Pro train the language model's layers. Leave `freeze_language_model` "
            "out."
        )
    keys = changed(tuning, "lora_target", "freeze_trainable", "use_llama_pro")
    return dict.fromkeys(keys, "`freeze_language_model` is set")


def _check_own_keys(tuning: TuningSettings) -> None:
    """Those of LISA, LLaMA-Pro and OFT."""
    kind, blocks = tuning.finetuning_type, tuning.llamapro_num_new_blocks
    if tuning.lisa_activated_layers and kind != "full":
        raise UserError("`lisa_activated_layers` needs `finetuning_type: full`.")
    if kind == "llamapro" and blocks % (tuning.llamapro_num_groups or 1):
        raise UserError(f"`llamapro_num_groups` must divide `llamapro_num_new_blocks`, {blocks}.")
    if kind == "oft" and bool(tuning.oft_rank) == bool(tuning.block_size):
        raise UserError(
            "Set one of `oft_rank` and `oft_block_size`. Their product is a layer's width."
        )
    if kind == "oft" and tuning.block_size == 1:
        raise UserError("`oft_block_size` cannot be 1: such a block has nothing to rotate.")


def check_model(model: ModelSettings) -> Unused:
    if model.image_max_pixels and (model.image_min_pixels or 0) > model.image_max_pixels:
        raise UserError("`image_min_pixels` cannot be more than `image_max_pixels`.")
    if model.quantization_bit == 4:
        return {}
    keys = changed(model, "quantization_type", "double_quantization")
    return dict.fromkeys(keys, "`quantization_bit` is not 4")
