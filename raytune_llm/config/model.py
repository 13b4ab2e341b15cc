"""The settings that say which model is loaded, which of its weights are trained, and how."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from raytune_llm.config.option import Unused, changed, option
from raytune_llm.errors import UserError

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
RopeType = Literal["linear", "dynamic", "yarn", "llama3"]
AttentionName = Literal["auto", "disabled", "sdpa", "fa2", "fa3"]
TunerName = Literal["lora", "full", "freeze", "adalora", "vera", "boft", "fourierft", "ia3", "miss"]
LoraInit = Literal["default", "gaussian", "orthogonal", "pissa", "olora", "mica", "nora"]

# The keys that each `finetuning_type` reads. Any other that is given gets a warning.
_OF_ADAPTERS = {"lora_target", "additional_target", "peft_config", "create_new_adapter"}
_LOW_RANK = {"lora_rank", "lora_alpha", "lora_dropout"}
TUNER_KEYS: dict[TunerName, set[str]] = {
    "full": set(),
    "freeze": {"freeze_trainable_layers", "freeze_trainable_modules", "additional_target"},
    "lora": _OF_ADAPTERS | _LOW_RANK | {"use_rslora", "use_dora", "init_lora_weights"},
    "adalora": _OF_ADAPTERS | _LOW_RANK,
    "vera": _OF_ADAPTERS | {"lora_rank", "lora_dropout"},
    "boft": _OF_ADAPTERS | {"lora_dropout"},
    "fourierft": _OF_ADAPTERS,
    "ia3": _OF_ADAPTERS,
    "miss": _OF_ADAPTERS | {"lora_rank", "lora_dropout"},
}


ANY_TUNER_KEYS = set().union(*TUNER_KEYS.values())


def uses_modelscope() -> bool:
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true")


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    model_revision: str | None = option(None, help="The model's branch, tag or commit on its hub.")
    cache_dir: str | None = option(None, help="Where models are downloaded to.")
    hf_hub_token: str | None = option(
        None, help="For Hugging Face (default: HF_TOKEN, or the saved login).", secret=True
    )
    ms_hub_token: str | None = option(
        None, help="For ModelScope (default: MODELSCOPE_API_TOKEN).", secret=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(HubSettings):
    model_name_or_path: str = option(
        help="A model folder, a run folder, a checkpoint, a hub id or a catalogue name.",
        min_length=1,
    )
    adapter_name_or_path: tuple[str, ...] = option((), help="Adapters for it, applied in order.")
    torch_dtype: DtypeName = option(
        "auto", help="The arithmetic. `auto` is bfloat16 where the hardware does it natively."
    )
    trust_remote_code: bool = option(False, help="Run the Python code that comes with a model.")
    quantization_bit: int | None = option(
        None, help="Hold the base in 4 or 8 bits; 0 does not (default: as a run folder has it)."
    )
    quantization_type: Literal["nf4", "fp4"] = option("nf4", help="The 4-bit format.")
    double_quantization: bool = option(True, help="In 4 bits, quantise the scales too.")
    rope_scaling: RopeType | None = option(
        None, help="Stretch the positions to `cutoff_len` (default: as a run folder has it)."
    )
    flash_attn: AttentionName = option(
        "auto",
        help="The attention kernel. `auto` is torch's FlashAttention where the device has it.",
        aliases={"true": "fa2", "false": "auto", "eager": "disabled"},
    )
    upcast_layernorm: bool = option(False, help="Compute normalisation layers in float32.")

    def of_another(
        self,
        name: str,
        adapters: tuple[str, ...] = (),
        revision: str | None = None,
        bits: int | None = None,
    ) -> "ModelSettings":
        """A reward or reference model shares the hub's keys and the arithmetic."""
        return replace(
            self,
            model_name_or_path=name,
            adapter_name_or_path=adapters,
            model_revision=revision,
            quantization_bit=bits,
            rope_scaling=None,
        )


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    finetuning_type: TunerName = option(
        "lora", help="Which weights are trained.", aliases={"bone": "miss"}
    )
    lora_rank: int | None = option(
        None, help="The rank of the adapter (default: 8; vera 256, miss 64).", ge=1
    )
    lora_alpha: int | None = option(
        None, help="The adapter is scaled by alpha / rank (default: twice the rank).", ge=1
    )
    lora_dropout: float = option(0.0, help="Dropout on the adapter's input.", ge=0, lt=1)
    lora_target: tuple[str, ...] = option(
        ("all",),
        help="Module names; `all` is every linear layer but the head, `default` the family's own.",
        min_length=1,
    )
    additional_target: tuple[str, ...] = option((), help="Modules that are also trained, whole.")
    use_rslora: bool = option(False, help="Scale by alpha / sqrt(rank).")
    use_dora: bool = option(False, help="Train each weight's length apart from its direction.")
    init_lora_weights: LoraInit = option(
        "default", help="How the adapter starts.", aliases={"true": "default"}
    )
    peft_config: dict[str, Any] = option(
        {}, help="Further arguments of the tuner's PEFT config, such as {n_frequency: 500}."
    )
    create_new_adapter: bool = option(
        False, help="Merge the model's adapters and start a new one, in place of continuing."
    )
    freeze_trainable_layers: int = option(2, help="Train the last n layers, or the first -n.")
    freeze_trainable_modules: tuple[str, ...] = option(
        ("all",), help="The parts of those layers, such as mlp.", min_length=1
    )
    add_tokens: tuple[str, ...] = option((), help="Tokens to add, if they are new, and to train.")

    @property
    def makes_adapter(self) -> bool:
        return self.finetuning_type not in ("full", "freeze")

    @property
    def rank(self) -> int:
        return self.lora_rank or {"vera": 256, "miss": 64}.get(self.finetuning_type, 8)

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 2 * self.rank


@dataclass(frozen=True, kw_only=True)
class ForwardSettings:
    gradient_checkpointing: bool | None = option(
        None, help="Recompute activations to save memory (default: on for a GPU, off for a CPU)."
    )
    shift_attn: bool = option(False, help="Train with shifted sparse attention (S2-Attn).")
    neftune_noise_alpha: float = option(0.0, help="The noise on embeddings in training.", ge=0)
    router_aux_loss_coef: float = option(
        0.0, help="The weight of a mixture of experts' balancing loss.", ge=0
    )
    enable_liger_kernel: bool = option(False, help="Use Liger's fused norms, MLPs and RoPE.")
    use_unsloth: bool = option(False, help="Let Unsloth load the model and add the LoRA.")


def check_bits(config: Any) -> None:
    for section in vars(config).values():
        for key, bits in vars(section).items():
            if key.endswith("quantization_bit") and bits not in (None, 0, 4, 8):
                raise UserError(f"`{key}` cannot be {bits}. Give 4 or 8, or 0 for none.")


def check_tuning(tuning: TuningSettings) -> None:
    if tuning.add_tokens and tuning.finetuning_type not in ("lora", "freeze", "full"):
        raise UserError("`add_tokens` needs a `finetuning_type` of lora, freeze or full.")
    if tuning.finetuning_type == "freeze" and not tuning.freeze_trainable_layers:
        raise UserError("`freeze_trainable_layers` cannot be 0. Give n, or -n for the first n.")
    if tuning.use_dora and tuning.init_lora_weights == "mica":
        raise UserError("`use_dora` and `init_lora_weights: mica` exclude each other.")


def unused_in_model(model: ModelSettings) -> Unused:
    if model.quantization_bit == 4:
        return {}
    keys = changed(model, "quantization_type", "double_quantization")
    return dict.fromkeys(keys, "`quantization_bit` is not 4")
