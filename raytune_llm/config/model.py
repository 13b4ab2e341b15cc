"""Settings of loading the model, of the fine-tuning method and of the forward pass."""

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

# The options that each `finetuning_type` reads. Setting another method's gets a warning.
_ADAPTER_KEYS = {"lora_target", "additional_target", "peft_config", "create_new_adapter"}
_LOW_RANK = {"lora_rank", "lora_alpha", "lora_dropout"}
TUNER_KEYS: dict[TunerName, set[str]] = {
    "full": set(),
    "freeze": {"freeze_trainable_layers", "freeze_trainable_modules", "additional_target"},
    "lora": _ADAPTER_KEYS | _LOW_RANK | {"use_rslora", "use_dora", "init_lora_weights"},
    "adalora": _ADAPTER_KEYS | _LOW_RANK,
    "vera": _ADAPTER_KEYS | {"lora_rank", "lora_dropout"},
    "boft": _ADAPTER_KEYS | {"lora_dropout"},
    "fourierft": _ADAPTER_KEYS,
    "ia3": _ADAPTER_KEYS,
    "miss": _ADAPTER_KEYS | {"lora_rank", "lora_dropout"},
}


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
        help="Names of the modules that get an adapter. `all` is every linear layer but the "
        "output head, and `default` is the model family's usual set.",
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
    add_tokens: tuple[str, ...] = option(
        (), help="Tokens to add to the vocabulary, if they are new, and to train."
    )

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
        None,
        help="Recompute activations in the backward pass to save memory (default: on for a GPU, "
        "off for a CPU).",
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
    if tuning.add_tokens and tuning.finetuning_type not in ("lora", "freeze", "full"):
        raise UserError("`add_tokens` needs a `finetuning_type` of lora, freeze or full.")
    if tuning.finetuning_type == "freeze" and not tuning.freeze_trainable_layers:
        raise UserError("`freeze_trainable_layers` cannot be 0. Give n, or -n for the first n.")
    if tuning.use_dora and tuning.init_lora_weights == "mica":
        raise UserError("`use_dora` and `init_lora_weights: mica` exclude each other.")
    of_others = set().union(*TUNER_KEYS.values()) - TUNER_KEYS[tuning.finetuning_type]
    keys = [key for key in changed(tuning) if key in of_others]
    return dict.fromkeys(keys, f"`finetuning_type` is {tuning.finetuning_type}")


def unused_in_model(model: ModelSettings) -> Unused:
    if model.quantization_bit == 4:
        return {}
    keys = changed(model, "quantization_type", "double_quantization")
    return dict.fromkeys(keys, "`quantization_bit` is not 4")
