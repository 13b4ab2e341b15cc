"""Ways to load, tune and optimise that cannot be combined, and those that others leave idle."""

from importlib.util import find_spec
from typing import Any

from raytune_llm.config.model import TUNER_KEYS, ModelSettings, TuningSettings
from raytune_llm.config.optimizer import SCHEDULE_KEYS, OptimizerSettings
from raytune_llm.config.option import Unused, changed
from raytune_llm.config.sampling import GenerationSettings, SamplerSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError

_OF_SOME_TUNER = set().union(*TUNER_KEYS.values())


def require_package(module: str, needed_by: str, extra: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"{needed_by} needs the package {module}. Run: pip install 'raytune-llm[{extra}]'"
        )


def check_bits(config: Any) -> None:
    for section in vars(config).values():
        for key, bits in vars(section).items():
            if key.endswith("quantization_bit") and bits not in (None, 0, 4, 8):
                raise UserError(f"`{key}` cannot be {bits}. Give 4 or 8, or 0 for none.")


def check_sampler(sampler: SamplerSettings) -> Unused:
    if sampler.infer_backend != "vllm":
        return dict.fromkeys(changed(sampler, "vllm_"), "`infer_backend` is not vllm")
    if find_spec("vllm") is None:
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


def check_training(config: TrainConfig) -> None:
    check_bits(config)
    _check_tuning(config.tuning)
    _check_optimizer(config.optimizer, config.tuning)
    _check_schedule(config.optimizer)
    if config.model.quantization_bit:
        check_quantized(config, "`quantization_bit` is set")
    if config.forward.shift_attn and config.compares_passes:
        raise UserError(f"{config.stage} cannot use `shift_attn`: it compares with full attention.")
    if config.forward.use_unsloth and (
        config.tuning.finetuning_type != "lora" or zero_stage(config) == 3
    ):
        raise UserError("`use_unsloth` needs `finetuning_type: lora`, and a ZeRO stage below 3.")
    if key := config.needs_whole_state:
        if zero_stage(config) > 1:
            raise UserError(f"`{key}` cannot be sharded by ZeRO-2 or 3. Leave `deepspeed` out.")
        if config.model.torch_dtype == "float16":
            raise UserError(f"`{key}` cannot train in float16. Use bfloat16 or float32.")


def check_quantized(config: TrainConfig, because: str) -> None:
    tuning = config.tuning
    if tuning.finetuning_type not in ("lora", "adalora", "vera", "ia3"):
        raise UserError(
            f"The base is quantised ({because}), and `finetuning_type: {tuning.finetuning_type}` "
            "needs its full weights. Use lora."
        )
    if (init := tuning.init_lora_weights) in ("pissa", "olora", "mica"):
        raise UserError(f"The base is quantised ({because}), and {init} needs its full weights.")
    if zero_stage(config) == 3:
        raise UserError(f"The base is quantised ({because}), which ZeRO-3 cannot shard. Use zero2.")


def zero_stage(config: TrainConfig) -> int:
    return read_zero_config(config.cluster.deepspeed)["zero_optimization"]["stage"]


def zero_config(config: TrainConfig) -> dict[str, Any]:
    """The user's part of DeepSpeed's config, at stage 0 if the optimiser cannot be sharded."""
    given = read_zero_config(config.cluster.deepspeed)
    return given | {"zero_optimization": {"stage": 0}} if config.needs_whole_state else given


def _check_tuning(tuning: TuningSettings) -> None:
    if tuning.add_tokens and tuning.finetuning_type not in ("lora", "freeze", "full"):
        raise UserError("`add_tokens` needs a `finetuning_type` of lora, freeze or full.")
    if tuning.finetuning_type == "freeze" and not tuning.freeze_trainable_layers:
        raise UserError("`freeze_trainable_layers` cannot be 0. Give n, or -n for the first n.")
    if tuning.use_dora and tuning.init_lora_weights == "mica":
        raise UserError("`use_dora` and `init_lora_weights: mica` exclude each other.")


def _check_optimizer(optimizer: OptimizerSettings, tuning: TuningSettings) -> None:
    if optimizer.loraplus_lr_ratio and tuning.finetuning_type != "lora":
        raise UserError("`loraplus_lr_ratio` needs `finetuning_type: lora`.")
    if optimizer.optim == "adamw_8bit":
        require_package("bitsandbytes", "`optim: adamw_8bit`", "bitsandbytes")
    if not optimizer.use_galore:
        return
    if tuning.makes_adapter:
        raise UserError("`use_galore` replaces an adapter. Set `finetuning_type: full`, or freeze.")
    if optimizer.use_muon:
        raise UserError("`use_galore` and `use_muon` exclude each other. Keep one of them.")
    require_package("galore_torch", "`use_galore`", "galore")


def _check_schedule(optimizer: OptimizerSettings) -> None:
    name, given = optimizer.lr_scheduler_type, optimizer.lr_scheduler_kwargs
    known = SCHEDULE_KEYS.get(name, set())
    if unknown := given.keys() - known:
        raise UserError(
            f"The {name} schedule has no `{min(unknown)}`. `lr_scheduler_kwargs` may hold: "
            f"{', '.join(sorted(known)) or 'nothing'}."
        )
    if min(given.values(), default=0) < 0 or given.get("timescale") == 0:
        raise UserError("`lr_scheduler_kwargs` must be positive.")
    if name == "cosine_with_min_lr" and len(given.keys() & {"min_lr", "min_lr_rate"}) != 1:
        raise UserError(f"{name} needs one of min_lr and min_lr_rate in `lr_scheduler_kwargs`.")
    if name == "warmup_stable_decay" and "num_decay_steps" not in given:
        raise UserError(f"{name} needs num_decay_steps in `lr_scheduler_kwargs`.")
    if name == "polynomial" and 0 < (optimizer.learning_rate or 0) <= given.get("lr_end", 1e-7):
        raise UserError(f"{name} needs a `learning_rate` above lr_end.")


def unused_in_model(model: ModelSettings) -> Unused:
    if model.quantization_bit == 4:
        return {}
    keys = changed(model, "quantization_type", "double_quantization")
    return dict.fromkeys(keys, "`quantization_bit` is not 4")


def unused_in_training(config: TrainConfig) -> Unused:
    tuning, unused = config.tuning, unused_in_model(config.model)
    if not config.uses_dropout:
        noise = changed(tuning, "lora_dropout") + changed(config.forward, "neftune")
        unused |= dict.fromkeys(noise, f"{config.stage} runs without dropout or noise")
    of_others = _OF_SOME_TUNER - TUNER_KEYS[tuning.finetuning_type]
    idle = [key for key in changed(tuning) if key in of_others]
    unused |= dict.fromkeys(idle, f"`finetuning_type` is {tuning.finetuning_type}")
    if not config.optimizer.use_galore:
        unused |= dict.fromkeys(changed(config.optimizer, "galore_"), "`use_galore` is off")
    return unused
