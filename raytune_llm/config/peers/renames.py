"""Tables of the peers' names for our options, and for their values."""

from typing import Any, NamedTuple

from raytune_llm.config.peers import values
from raytune_llm.config.peers.values import Conversion, either, inverse, names, one_of, share


class Rename(NamedTuple):
    ours: str
    convert: Conversion = values.unchanged


class Switch(NamedTuple):
    """A peer's boolean. True sets our option to `value`; false only undoes an earlier layer's."""

    ours: str
    value: Any


_ATTENTION = {
    "eager": "disabled",
    "sdpa": "sdpa",
    "flash_attn": "fa2",
    "flash_attention_2": "fa2",
    "flash_attention_3": "fa3",
}
_STOPPING = {"first_exhausted": "interleave_under", "all_exhausted": "interleave_over"}

_EARLY_LLAMA_FACTORY = {
    "checkpoint_dir": Rename("adapter_name_or_path"),
    "system_prompt": Rename("default_system", values.one_for_all_datasets),
    "sft_packing": Rename("packing"),
    "cache_path": Rename("tokenized_path"),
    "resume_lora_training": Rename("create_new_adapter", inverse),
    "num_layer_trainable": Rename("freeze_trainable_layers"),
    "name_module_trainable": Rename("freeze_trainable_modules"),
    "neft_alpha": Rename("neftune_noise_alpha"),
    "dpo_beta": Rename("pref_beta"),
    "ref_model_checkpoint": Rename("ref_model_adapters"),
    "reward_model_checkpoint": Rename("reward_model_adapters"),
    "ppo_logger": Rename("report_to"),
    "image_resolution": Rename("image_max_pixels", values.area),
    "evaluation_strategy": Rename("eval_strategy"),
    "image_dir": Rename("media_dir"),
}
_LLAMA_FACTORY = {
    "warmup_ratio": Rename("warmup_steps", share),
    "eval_num_beams": Rename("num_beams"),
    "freeze_extra_modules": Rename("additional_target"),
    "add_special_tokens": Rename("add_tokens"),
    "moe_aux_loss_coef": Rename("router_aux_loss_coef"),
    "swanlab_run_name": Rename("run_name"),
    "ray_num_workers": Rename("num_workers"),
}
_SWIFT = {
    "rlhf_type": Rename("stage"),
    "model": Rename("model_name_or_path"),
    "adapters": Rename("adapter_name_or_path"),
    "quant_bits": Rename("quantization_bit"),
    "bnb_4bit_quant_type": Rename("quantization_type"),
    "bnb_4bit_use_double_quant": Rename("double_quantization"),
    "max_pixels": Rename("image_max_pixels"),
    "attn_impl": Rename("flash_attn", one_of(_ATTENTION)),
    "use_liger_kernel": Rename("enable_liger_kernel"),
    "tuner_backend": Rename("use_unsloth", one_of({"peft": False, "unsloth": True})),
    "new_special_tokens": Rename("add_tokens", values.listed_tokens),
    # Data
    "system": Rename("default_system", values.text_or_file),
    "max_length": Rename("cutoff_len"),
    "val_dataset": Rename("eval_dataset"),
    "split_dataset_ratio": Rename("val_size", share),
    "shuffle_buffer_size": Rename("buffer_size"),
    "interleave_prob": Rename("interleave_probs"),
    "stopping_strategy": Rename("mix_strategy", one_of(_STOPPING)),
    "load_from_cache_file": Rename("overwrite_cache", inverse),
    "dataset_num_proc": Rename("preprocessing_num_workers"),
    "dataset_shuffle": Rename("disable_shuffling", inverse),
    "train_dataloader_shuffle": Rename("disable_shuffling", inverse),
    # Tuning
    "tuner_type": Rename("finetuning_type"),
    "train_type": Rename("finetuning_type"),
    "target_modules": Rename("lora_target"),
    "modules_to_save": Rename("additional_target"),
    "freeze_vit": Rename("freeze_vision_tower"),
    "freeze_aligner": Rename("freeze_multi_modal_projector"),
    "freeze_llm": Rename("freeze_language_model"),
    "init_weights": Rename("init_lora_weights"),
    "lorap_lr_ratio": Rename("loraplus_lr_ratio"),
    "optimizer": Rename("use_muon", one_of({"default": False, "muon": True})),
    "galore_update_proj_gap": Rename("galore_update_interval"),
    "early_stop_interval": Rename("early_stopping_steps"),
    "swanlab_exp_name": Rename("run_name"),
    # Alignment
    "beta": Rename("pref_beta"),
    "loss_type": Rename("pref_loss"),
    "label_smoothing": Rename("dpo_label_smoothing"),
    "desirable_weight": Rename("kto_chosen_weight"),
    "undesirable_weight": Rename("kto_rejected_weight"),
    "ref_adapters": Rename("ref_model_adapters"),
    "reward_adapters": Rename("reward_model_adapters"),
    "num_ppo_epochs": Rename("ppo_epochs"),
    "whiten_rewards": Rename("ppo_whiten_rewards"),
    "response_length": Rename("max_completion_length"),
    "max_new_tokens": Rename("max_completion_length"),
    "vllm_max_num_seqs": Rename("max_num_seqs"),
}
_IS_SEQUENTIAL = {"sequential": True} | dict.fromkeys(
    ("random", "group_by_length", "batch_rebalance"), False
)
_TRANSFORMERS = {
    "activation_checkpointing": Rename("gradient_checkpointing"),
    "train_sampling_strategy": Rename("disable_shuffling", one_of(_IS_SEQUENTIAL)),
}
_TRL = {
    "attn_implementation": Rename("flash_attn", one_of(_ATTENTION)),
    "use_bnb_nested_quant": Rename("double_quantization"),
    "chat_template_path": Rename("template", values.jinja_file),
    # Data
    "dataset_name": Rename("dataset"),
    "dataset_config": Rename("subset"),
    "dataset_train_split": Rename("split"),
    "dataset_test_split": Rename("eval_split"),
    "dataset_streaming": Rename("streaming"),
    "test_split_size": Rename("val_size"),
    "max_seq_length": Rename("cutoff_len"),
    "truncation_mode": Rename(
        "truncation_strategy", one_of({"keep_start": "right", "keep_end": "left"})
    ),
    # Tuning
    "use_peft": Rename("finetuning_type", either("lora", "full")),
    "lora_r": Rename("lora_rank"),
    "lora_target_modules": Rename("lora_target"),
    "lora_modules_to_save": Rename("additional_target"),
    # Alignment
    "reward_model_name_or_path": Rename("reward_model"),
    "reward_model_path": Rename("reward_model"),
    "teacher_model_name_or_path": Rename("teacher_model"),
    "mask_truncated_completions": Rename("overlong_filter"),
    "off_policy_mask_threshold": Rename("off_policy_sequence_mask_delta"),
    "sapo_temperature_pos": Rename("tau_pos"),
    "sapo_temperature_neg": Rename("tau_neg"),
}
RENAMES = _EARLY_LLAMA_FACTORY | _LLAMA_FACTORY | _SWIFT | _TRANSFORMERS | _TRL

# These mark a config as TRL's. The last are translated by `trl_rules`.
TRL_KEYS = {
    *_TRL,
    *names("load_in_4bit load_in_8bit vllm_enable_sleep_mode"),
    *names(
        "dtype assistant_only_loss completion_only_loss dataset_text_field shuffle_dataset "
        "normalize_advantages multi_objective_aggregation"
    ),
}

RENAMES_OUTSIDE_TRAINING = {
    "infer_dtype": Rename("torch_dtype"),
    "val_dataset": Rename("dataset"),
    "result_path": Rename("output_file"),
    "output_dir": Rename("export_dir"),
    "max_shard_size": Rename("export_size", values.gigabytes),
    "export_hub_model_id": Rename("hub_model_id"),
}

# These two are our own as well, so they do not mark a config as a peer's.
DTYPE_SWITCHES = {
    "bf16": Switch("torch_dtype", "bfloat16"),
    "fp16": Switch("torch_dtype", "float16"),
}
SWITCHES = DTYPE_SWITCHES | {
    "pure_bf16": Switch("torch_dtype", "bfloat16"),
    "pissa_init": Switch("init_lora_weights", "pissa"),
    "disable_gradient_checkpointing": Switch("gradient_checkpointing", False),
    "load_in_4bit": Switch("quantization_bit", 4),
    "load_in_8bit": Switch("quantization_bit", 8),
    "vllm_enable_sleep_mode": Switch("sleep_level", 2),
}

# For a key of ours, the peers' values and what we call them.
VALUES: dict[str, dict[str, Any]] = {
    "lora_target": {"all-linear": "all"},
    "pref_loss": {"aot_pair": "aot_unpaired"},
    "top_k": {"-1": 0},
    "optim": {
        "adamw_hf": "adamw_torch",
        "paged_adamw_32bit": "adamw_torch",
        "paged_adamw_8bit": "adamw_8bit",
    },
}

# For each tuner, ms-swift's keys and the arguments of its PEFT config that they set.
PEFT_ARGUMENTS = {
    "fourierft": {"fourier_n_frequency": "n_frequency", "fourier_scaling": "scaling"},
    "boft": {
        f"boft_{name}": f"boft_{name}"
        for name in ("block_size", "block_num", "n_butterfly_factor", "dropout")
    },
    "vera": {
        "vera_rank": "r",
        "vera_dropout": "vera_dropout",
        "vera_d_initial": "d_initial",
        "vera_projection_prng_key": "projection_prng_key",
    },
    "adalora": {
        f"adalora_{name}": name
        for name in (
            *("target_r", "init_r", "tinit", "tfinal"),
            *("deltaT", "beta1", "beta2", "orth_reg_weight"),
        )
    },
}
