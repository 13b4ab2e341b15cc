"""Peers' keys that are refused, because they would change the result and are not implemented."""

from typing import Any, NamedTuple

from raytune_llm.config.peers.values import is_off, names, plain
from raytune_llm.config.syntax import is_null


class Refusal(NamedTuple):
    keys: str
    advice: str
    # Accepted values, which ask for what happens here anyway. If empty, only "off" is accepted.
    accepted: tuple[Any, ...] = ()
    stages: str = ""  # the stages that refuse it (default: all)

    def allows(self, value: Any) -> bool:
        if not self.accepted:
            return is_off(value)
        return is_null(value) or plain(value).lower() in map(plain, self.accepted)


_SOME_LAYERS = "The nearest is `finetuning_type: freeze`, with `freeze_trainable_layers`."
_REFT = "ReFT is not implemented. The nearest is `finetuning_type: ia3`, or lora."
_SAFETENSORS = "Weights are written as safetensors. Leave it out."
_OWN_TEMPLATE = "The chat template decides that. Give your own as `template: file.jinja`."
_ZERO = "Training goes through DeepSpeed's ZeRO. Use `deepspeed: zero3`, or zero3_offload."
_GALORE = "GaLore has one form here: the standard projection of every layer's matrices."

_MULTIMODAL = [
    Refusal(
        "video_max_pixels video_min_pixels video_resolution video_fps video_maxlen "
        "use_audio_in_video audio_sampling_rate",
        "Only text and images are supported. Leave it out.",
    ),
    Refusal("visual_inputs", "A vision model sees the rows' images without it. Leave it out."),
    Refusal("norm_bbox", "Boxes are not rescaled. Write them into the text as the model has them."),
    Refusal(
        "vllm_limit_mm_per_prompt vllm_mm_processor_cache_gb",
        "vLLM is sent only text. For images, leave it and `infer_backend` out.",
    ),
    Refusal(
        "train_mm_proj_only",
        "Set `freeze_language_model: true` and `freeze_multi_modal_projector: false`.",
    ),
]
_MODEL = [
    Refusal(
        "image_do_pan_and_scan crop_to_patches",
        "The model's processor decides on crops. It may take `image_processor_kwargs`.",
    ),
    Refusal(
        "quantization_method quant_method",
        "Only bitsandbytes quantises here. Use `quantization_bit`, or name a quantised model.",
        ("bnb", "bitsandbytes"),
    ),
    Refusal("export_quantization_bit", "Set `export_gguf`, or quantise the exported folder."),
    Refusal("export_legacy_format", _SAFETENSORS),
    Refusal("safe_serialization save_safetensors", _SAFETENSORS, (True,)),
    Refusal("merge_lora", "`export` always merges, and the run folder holds the adapter.", (True,)),
    Refusal("adapter_folder", "Give the adapter's own folder as `adapter_name_or_path`."),
    Refusal("train_from_scratch init_strategy", "Save a model with such weights, and name it."),
    Refusal("mixture_of_depths", "A model keeps its architecture. Leave it out."),
    Refusal("model_kwargs", "Edit the model's config.json."),
    Refusal("max_model_len", "`rope_scaling` stretches the positions to `cutoff_len`."),
    Refusal("fp8", "The narrowest precision is `torch_dtype: bfloat16`."),
    Refusal("new_special_tokens_config", "List the tokens in `add_tokens`."),
    Refusal("init_special_tokens", "`add_tokens` has one way to start them.", ("noise_init",)),
    Refusal("task_type", "Only `stage: rm` trains a classifier.", ("causal_lm",)),
    Refusal("task_type", "rm trains a classifier with one label.", ("seq_cls",), "rm"),
    Refusal("num_labels", "`stage: rm` trains one label, and no other stage has any.", (1,)),
]
_DATA = [
    Refusal("split_special_tokens", "Change such text in the rows."),
    Refusal("ignore_pad_token_for_loss", "Padding is never trained. Leave it out.", (True,)),
    Refusal(
        "cached_dataset cached_val_dataset",
        "Give the rows as `dataset` and `eval_dataset`. `tokenized_path` keeps their tokens.",
    ),
    Refusal("custom_dataset_info", "Describe them in dataset_info.json, under `dataset_dir`."),
    Refusal("custom_register_path", "Name files or hub ids in `dataset`, with `columns`."),
    Refusal("model_name model_author", "Write the names into the rows."),
    Refusal("strict", "A row that cannot be used is counted, and `check` shows why."),
    Refusal("packing_length", "`packing` fills a step by `cutoff_len`."),
    Refusal("dataloader_drop_last", "Every row is trained. `max_samples` can round their number."),
    Refusal("tool_format agent_template response_prefix", _OWN_TEMPLATE),
    Refusal("preserve_thinking", "If the template reads it, give it in `chat_template_kwargs`."),
    Refusal("use_chat_template", "`stage: pt` trains on plain text.", (True,)),
    Refusal("skip_special_tokens", "Completions are decoded without them. Leave it out.", (True,)),
]
_TUNING = [
    Refusal("reft_layer_key reft_layers reft_rank reft_intervention_type reft_args", _REFT),
    Refusal(
        "freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters "
        "trainable_parameters_regex",
        f"{_SOME_LAYERS} `additional_target` adds modules to it.",
    ),
    Refusal("target_regex", "List the modules in `lora_target`."),
    Refusal("target_parameters lora_bias", "Give PEFT's own argument in `peft_config`."),
    Refusal("use_apollo use_badam", "The nearest is `use_galore`."),
    Refusal("use_adam_mini", "The nearest is `optim: adamw_8bit`."),
    Refusal("optim_args", "AdamW takes `adam_beta1`, `adam_beta2` and `adam_epsilon`."),
    Refusal("galore_target galore_target_modules", _GALORE, ("all", "all-linear")),
    Refusal("galore_proj_type", _GALORE, ("std",)),
    Refusal("galore_with_embedding galore_quantization", _GALORE),
    Refusal("loraplus_lr_embedding", "LoRA+ has only `loraplus_lr_ratio`.", (1e-6,)),
    Refusal("max_epochs", "Use `num_train_epochs`, or `max_steps`."),
    Refusal(
        "use_dft_loss enable_dft_loss use_asft_loss use_eaft_loss label_smoothing_factor",
        "sft's loss is the plain cross-entropy. Leave it out to train with that.",
    ),
]
_ALIGNMENT = [
    Refusal("pref_bco_weight", "Use `pref_loss: sigmoid,bco_pair`, with `loss_weights`."),
    Refusal("sync_ref_model", "The reference stays fixed. A new run from this one renews it."),
    Refusal("chord_sft_dataset", "Run `stage: sft` on those rows first."),
    Refusal("reward_model_plugin", "Call that model from a function in `reward_funcs`."),
    Refusal("use_gym_env gym_env", "Write the environment as an `environment_factory`."),
    Refusal("advantage_reweight sdar_loss_coef", "A teacher's signal has only `teacher_kl_coef`."),
    Refusal("rollout_importance_sampling_mode", "`async_generate` has its own correction."),
    Refusal(
        "min_p stop_words structured_outputs_regex",
        "Sampling is shaped by `temperature`, `top_p` and `top_k`.",
    ),
]
_RUN = [
    Refusal("fsdp", f"FSDP is not implemented. {_ZERO}"),
    Refusal("use_kt", f"KTransformers is not implemented. {_ZERO}"),
    Refusal(
        "use_mca tensor_model_parallel_size pipeline_model_parallel_size "
        "expert_model_parallel_size",
        f"Megatron is not implemented. {_ZERO}",
    ),
    Refusal("use_hyper_parallel deepspeed_autotp_size", _ZERO),
    Refusal("zero_hpz_partition_size", "Set it in the JSON file that `deepspeed` names."),
    Refusal(
        "ray_init_kwargs",
        "RAY_ADDRESS names the cluster, and `ray job submit --runtime-env` sets its environment.",
    ),
    Refusal("ENV", "Export those variables. NPROC_PER_NODE is `num_workers` here."),
    Refusal("use_cpu", "Set `resources_per_worker` to CPUs only, such as {CPU: 8}."),
    Refusal("swanlab_mode", "Set the variable SWANLAB_MODE.", ("cloud",)),
    Refusal("push_to_hub", "`raytune-llm export` takes it, and uploads the trained model."),
    Refusal(
        "task task_dir lang n_shot save_dir n_avg save_name eval_use_evalscope",
        "Benchmarks are run by `raytune-llm eval`.",
    ),
    Refusal("batch_size", "Training has `global_batch_size`; benchmarks are `raytune-llm eval`."),
]
_TRL = [
    Refusal(
        "model_init_kwargs",
        "Set `torch_dtype`, `flash_attn`, `model_revision` and `quantization_bit` themselves.",
    ),
    Refusal("teacher_model_init_kwargs", "The nearest is `teacher_model_revision`."),
    Refusal("sft_model_path", "Name it as `model_name_or_path`, or else as `ref_model`."),
    Refusal("cast_lm_head_to_fp32", "The nearest is `torch_dtype: float32`, for all layers."),
    Refusal("lora_target_parameters", "`lora_target` takes experts too, and `all` has them."),
    Refusal("optim_target_modules", _GALORE),
    Refusal("eos_token", _OWN_TEMPLATE),
    Refusal("datasets", "List them in `dataset`, as id or id:subset, with one `split`."),
    Refusal("dataset_kwargs", "Rows are always tokenised here. `tokenized_path` keeps the tokens."),
    Refusal("max_prompt_length", "Use `cutoff_len`, which limits the prompt in ppo and grpo."),
    Refusal("total_episodes", "Use `max_steps`: the episodes divided by `global_batch_size`."),
    Refusal("average_tokens_across_devices", "A step's loss is over all workers.", (True,)),
    Refusal("parallelism_config", f"{_ZERO} `sequence_parallel_size` splits a row."),
    Refusal("eval_delay", "Evaluations come every `eval_steps` from the start."),
    Refusal("generate_during_eval", "Run `raytune-llm infer` on the trained model."),
    Refusal("ignore_data_skip", "A resume is exact. `resume_only_model` starts the rows again."),
    Refusal(
        "full_determinism", "`seed` fixes all random draws, but not the order of a GPU's sums."
    ),
    Refusal("f_divergence_type", "Give such a loss as `pref_loss: file.py:name`.", ("reverse_kl",)),
    Refusal("use_weighting", "WPO is not built in. The nearest is `pref_loss: file.py:name`."),
    Refusal("alpha", "AlphaPO is not built in; `stage: simpo` is nearest. LoRA has `lora_alpha`."),
    Refusal(
        "generation_kwargs vllm_structured_outputs_regex",
        "Sampling is shaped by `temperature`, `top_p` and `top_k`.",
    ),
    Refusal(
        "entropy_coef use_adaptive_entropy",
        "There is no entropy bonus. A higher `epsilon_high` also keeps the entropy up.",
    ),
    Refusal("use_bias_correction_kl", "The KL term that `beta` weighs has no importance ratio."),
    Refusal("reward_clip_range", "Clip the values in your function of `reward_funcs`."),
]
# That trainer has other defaults, and a `peft_config` that is not ours, so no part is translated.
_V1 = [
    Refusal(keys, f"LLaMA-Factory's v1 format is not read. {advice}")
    for keys, advice in {
        "train_dataset": "Name the rows in `dataset`.",
        "model_class": "Set `stage` and `finetuning_type`, and `lora_rank` and its like.",
        "micro_batch_size": "Use `per_device_train_batch_size`.",
        "batching_strategy": "`max_tokens_per_pass` sizes the micro-batches.",
        "dist_config": "Use `deepspeed: zero3` for FSDP too, and `sequence_parallel_size`.",
        "quant_config": "Use `quantization_bit`.",
        "kernel_config": "The nearest is `enable_liger_kernel`.",
        "init_config sample_backend": "Leave it out.",
    }.items()
]
REFUSED = _MULTIMODAL + _MODEL + _DATA + _TUNING + _ALIGNMENT + _RUN + _TRL + _V1

REFUSED_TUNERS = {
    "reft": _REFT,
    "lora_llm": "Use lora with `freeze_vision_tower: false`, which adapts the tower too.",
    "adapter": "Bottleneck adapters are not implemented. The nearest is lora.",
}

# A peer ignores another stage's options, except for these, which it would read in this stage too.
_SAMPLING = "ppo grpo gkd"
REFUSED_IN_OTHER_STAGES = [
    Refusal("train_on_prompt", "Only sft can train on prompts."),
    Refusal("loss_scale", "This stage trains the last response.", ("last_round",)),
    Refusal("loss_scale", "pt trains every token.", ("default", "all"), "pt"),
    Refusal("predict_with_generate", "Use `stage: sft`, or `raytune-llm infer`."),
    Refusal("loss_type", "This stage has one loss. Leave it out."),
    Refusal("loss_type", "`stage: cpo` has the other losses.", ("simpo",), "simpo"),
    Refusal("loss_weights", "Only dpo mixes losses."),
    Refusal("pref_ftx", "kto adds no cross-entropy. Run `stage: sft` first.", stages="kto"),
    Refusal("ld_alpha", "Only dpo's own losses have it.", (1,), "orpo simpo"),
    Refusal("multi_turn_scheduler", "grpo can distil over several turns.", stages="gkd"),
    Refusal("do_sample", "Rollouts are sampled. Lower `temperature`.", (True,), _SAMPLING),
    Refusal(
        "num_beams repetition_penalty",
        "Rollouts are shaped by `temperature`, `top_p` and `top_k`.",
        (1,),
        _SAMPLING,
    ),
]


def by_key(refusals: list[Refusal], stage: str | None) -> dict[str, Refusal]:
    """The refusals that apply in a stage, by key. Of two for one key, the later wins."""
    return {
        key: refusal
        for refusal in refusals
        if not refusal.stages or stage in names(refusal.stages)
        for key in names(refusal.keys)
    }
