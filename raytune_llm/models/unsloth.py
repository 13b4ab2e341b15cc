"""Letting Unsloth load a model and add its LoRA."""

import logging
import os

from raytune_llm.config.train_config import PROMPTS, TrainConfig
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import find_fp32, load_meta_model
from raytune_llm.models.hardware import Hardware, keep_in_fp32
from raytune_llm.models.kernels import can_use, require_padded
from raytune_llm.models.quantization import keep_differentiable, quantization_config
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import adapter_config
from raytune_llm.models.unused import release_towers

log = logging.getLogger(__name__)


def load_with_unsloth(source: ModelSource, config: TrainConfig, hardware: Hardware) -> Network:
    """The model with a new LoRA, or None with a warning where Unsloth cannot apply."""
    tuning = config.tuning
    obstacles = {
        "the model has an adapter": source.adapters,
        "the stage scores or samples": config.row_kind in ("scored pair", *PROMPTS),
        "the rows may have images": source.uses_towers,
        "tokens are added": tuning.add_tokens,
        "RoPE is scaled": source.config_changes,
        "the base must be dequantised": source.dequantized_format,
        "`peft_config` is set": tuning.peft_config,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        log.warning("`use_unsloth` has no effect, because %s.", reason)
        return None
    if not can_use("use_unsloth", "unsloth", "unsloth", hardware):
        return None

    meta_model = load_meta_model(source, None)
    lora = adapter_config(meta_model, source, tuning)
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"  # it would report each load to the hub
    from unsloth import FastLanguageModel

    bits = source.quantization.bits if source.quantization else None
    options = source.base.options
    if source.quantization:
        options["quantization_config"] = quantization_config(source.quantization, hardware.dtype)
    checkpointing = config.forward.gradient_checkpointing is not False and "unsloth"
    model, _ = FastLanguageModel.from_pretrained(
        model_name=source.base.location(weights=True),
        max_seq_length=config.length.cutoff_len,
        dtype=hardware.dtype,
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        device_map={"": hardware.device.index},
        trust_remote_code=source.settings.trust_remote_code,
        use_exact_model_name=True,  # it would swap in a copy of its own
        fix_tokenizer=False,
        use_gradient_checkpointing=checkpointing,
        **options,
    )
    keep_in_fp32(model, find_fp32(source, None, hardware.dtype))
    network = FastLanguageModel.get_peft_model(
        model,
        r=lora.r,
        target_modules=sorted(lora.target_modules),
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        init_lora_weights=lora.init_lora_weights,
        modules_to_save=lora.modules_to_save,
        use_gradient_checkpointing=checkpointing,
        random_state=config.run.seed,
        **({"target_parameters": lora.target_parameters} if lora.target_parameters else {}),
    )
    release_towers(unwrap(network), source)
    keep_differentiable(network)
    require_padded(unwrap(network), "Unsloth has its own attention")
    return network
