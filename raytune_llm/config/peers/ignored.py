"""Peers' keys that are ignored with a warning, and why. None of them changes what a run learns."""

from raytune_llm.config.peers.values import names


def _by_key(reasons: dict[str, str]) -> dict[str, str]:
    return {key: reason for reason, keys in reasons.items() for key in names(keys)}


_MODEL = {
    "a model's config.json gives its architecture": (
        "model_type ref_model_type teacher_model_type"
    ),
    "a reward model has its own template": "reward_template",
    "the fast tokenizer is always used": "use_fast_tokenizer",
    "`add_tokens` grows the embeddings where it must": "resize_vocab",
    "`torch_dtype` sets the precision": (
        "compute_dtype infer_dtype lora_dtype tf32 bf16_full_eval fp16_full_eval "
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage upcast_lmhead_output"
    ),
    "each worker or replica loads the model onto its own device": (
        "device_map max_memory quantization_device_map low_cpu_mem_usage offload_folder "
        "export_device"
    ),
    "`gradient_checkpointing` has one implementation": (
        "gradient_checkpointing_kwargs use_reentrant_gc use_unsloth_gc vit_gradient_checkpointing"
    ),
    "the kernels and caches are chosen for the device": (
        "use_v1_kernels torch_compile experts_impl use_cache use_kv_cache use_logits_to_keep"
    ),
    "PiSSA starts from an exact SVD": "pissa_iter",
    "a PiSSA adapter is always saved as a plain LoRA": "pissa_convert",
    "all layers are updated together, after the backward pass": (
        "galore_layerwise galore_optim_per_parameter"
    ),
}
_DATA = {
    "Ray Data reads and tokenises the rows": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor preprocessing_batch_size packing_num_proc lazy_tokenize "
        "data_shared_file_system dataloader_multiprocessing_context"
    ),
    "batches are padding-free wherever the model allows it": (
        "padding_free padding_side group_by_length packing_strategy block_diag_attn"
    ),
    "the columns that a stage can use are always kept": (
        "remove_unused_columns vllm_server_pass_dataset"
    ),
    "`seed` also sets the order of the rows": "data_seed",
    "`cutoff_len` limits a row": "model_max_length",
    "it limits generation in LLaMA-Factory; here `cutoff_len` limits a row, and "
    "`max_new_tokens` a completion": "max_length",
    "the hubs' own caches decide what is downloaded": "download_mode",
}
_RUN = {
    "`max_tokens_per_pass` sizes the micro-batches": (
        "per_device_eval_batch_size local_rollout_forward_batch_size eval_accumulation_steps "
        "auto_find_batch_size"
    ),
    "Ray and DeepSpeed connect the workers": (
        "ddp_timeout ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb "
        "ddp_broadcast_buffers local_rank master_addr master_port placement_strategy"
    ),
    "every run is on Ray, where `num_workers` and `deployments` place the models": (
        "use_ray device_groups"
    ),
    "the run folder is `output_dir`, which may be a URI": (
        "ray_run_name ray_storage_path ray_storage_filesystem logging_dir add_version "
        "create_checkpoint_symlink save_on_each_node ray_exp_name"
    ),
    "a checkpoint always holds what an exact resume needs": "save_only_model",
    "only training saves and logs": "save_strategy logging_strategy",
    "the curves are always drawn": "plot_loss",
    "the logged metrics are fixed, and `logging_steps` says how often they are written": (
        "logging_first_step log_level disable_tqdm include_num_input_tokens_seen "
        "include_tokens_per_second include_effective_tokens_per_second compute_accuracy "
        "acc_strategy print_param_status skip_memory_metrics eval_on_each_dataset "
        "wandb_log_unique_prompts log_rollout_offpolicy_metrics enable_channel_loss"
    ),
    "SwanLab reads its own SWANLAB_ variables": (
        "swanlab_project swanlab_workspace swanlab_api_key swanlab_token swanlab_logdir "
        "swanlab_lark_webhook_url swanlab_lark_secret swanlab_webhook_url swanlab_secret"
    ),
    "keys come only from the file and the flags, and all of them are checked": (
        "load_args load_data_args ignore_args_error check_model"
    ),
    "only `raytune-llm export` writes and uploads a merged model": (
        "export_dir export_size max_shard_size hub_model_id export_hub_model_id hub_private_repo "
        "hub_strategy"
    ),
}
_ONLINE = {
    "only grpo and gkd have a teacher": "teacher_deepspeed offload_teacher_model",
    "only ppo, grpo and gkd take turns on a GPU": "sleep_level offload_model offload_optimizer",
    "offloading always frees the memory at once": "gc_collect_after_offload",
    "`deployments.policy` places the sampler": (
        "vllm_tensor_parallel_size vllm_pipeline_parallel_size vllm_data_parallel_size"
    ),
    "weights reach the sampler through Ray, or as an adapter's files": (
        "vllm_server_group_port move_model_batches enable_flattened_weight_sync vllm_enable_lora "
        "ds3_gather_for_generation"
    ),
    "vLLM's engine arguments go in `vllm_config`, with `infer_backend: vllm`": (
        "vllm_max_model_len vllm_maxlen vllm_gpu_memory_utilization vllm_gpu_util "
        "vllm_enforce_eager vllm_max_lora_rank vllm_enable_prefix_caching vllm_engine_kwargs "
        "vllm_enable_expert_parallel vllm_use_async_engine vllm_disable_custom_all_reduce "
        "vllm_disable_cascade_attn"
    ),
}
_TRL = {
    "the stage gives the adapter its task": "lora_task_type",
    "only pt and sft use dropout": "disable_dropout",
    "a model's config.json says what it is": "is_encoder_decoder",
    "`gradient_checkpointing` has no settings, and is the way to save activations' memory": (
        "activation_checkpointing_kwargs activation_offloading"
    ),
    "the kernels, caches and batching are chosen for the device": (
        "torch_compile_backend torch_compile_mode liger_kernel_config torch_empty_cache_steps "
        "cache_implementation use_transformers_paged use_transformers_continuous_batching "
        "transformers_continuous_batching_config"
    ),
    "padding is left out wherever the model allows it, and never trained": (
        "pad_token pad_to_multiple_of padding_value eval_packing length_column_name"
    ),
    "the order of the rows is always repeatable": "dataloader_in_order",
    "the stage knows its labels, and computes its own metrics": (
        "label_names prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "include_for_metrics batch_eval_metrics"
    ),
    "the driver writes one log for all workers": (
        "log_on_each_node log_level_replica logging_nan_inf_filter debug"
    ),
    "a tracker of `report_to` reads its project from its own variable": (
        "project trackio_space_id trackio_bucket_id trackio_static_space_id"
    ),
    "a run that is stopped always saves a checkpoint, with all that a resume needs": (
        "enable_jit_checkpoint restore_callback_states_from_checkpoint"
    ),
    "only `raytune-llm export` uploads": "hub_always_push hub_revision log_completions_hub_repo",
    "Ray and DeepSpeed run the workers, without Accelerate or DDP": (
        "accelerator_config ddp_static_graph ignore_bias_buffers"
    ),
    "the reference model scores each batch when it is trained": (
        "precompute_ref_log_probs precompute_ref_batch_size"
    ),
    "`log_completions` writes all completions, and prints a few": (
        "log_multimodal num_completions_to_print log_unique_prompts"
    ),
    "the engine's arguments go in `vllm_config`, with `infer_backend: vllm`": (
        "vllm_model_impl vllm_max_model_length"
    ),
    "weights reach the sampler without a process group": "vllm_group_port",
    "the sampler's log-probs are corrected for only under `async_generate`, up to "
    "`staleness_weight_cap`": (
        "vllm_importance_sampling_correction vllm_importance_sampling_mode "
        "vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min "
        "vllm_importance_sampling_cap"
    ),
}
# The switch of each of these features is refused when it is on.
_OF_REFUSED_FEATURES = {
    "`finetuning_type` is another": "oft_target adapter_act adapter_length",
    "`use_apollo` is off": (
        "apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj "
        "apollo_proj_type apollo_scale_type apollo_layerwise apollo_scale_front"
    ),
    "`use_badam` is off": (
        "badam_mode badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio "
        "badam_mask_mode badam_verbose"
    ),
    "its loss is off": "asft_alpha eaft_alpha",
    "`fp8` is off": "fp8_backend fp8_enable_fsdp_float8_all_gather",
    "`fsdp` is off": "fsdp_config fsdp_transformer_layer_cls_to_wrap",
    "`use_kt` is off": (
        "kt_weight_path kt_expert_checkpoint_path kt_use_lora_experts kt_lora_expert_num "
        "kt_lora_expert_intermediate_size"
    ),
    "it is Megatron's, and `sequence_parallel_size` splits a row here": "sequence_parallel",
    "it tunes Megatron, and training goes through DeepSpeed": (
        "bias_activation_fusion apply_rope_fusion use_distributed_optimizer "
        "overlap_param_gather overlap_grad_reduce moe_grouped_gemm moe_token_dispatcher_type "
        "recompute_granularity"
    ),
    "`advantage_reweight` is not set": (
        "rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps "
        "rlsd_negative_only"
    ),
    "`f_divergence_type` is reverse_kl": "f_alpha_divergence_coef",
    "`use_adaptive_entropy` is off": (
        "entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target"
    ),
    "`sdar_loss_coef` is 0": "sdar_gate_beta",
    "`sync_ref_model` is off": "ref_model_sync_steps ref_model_mixup_alpha",
    "`rollout_importance_sampling_mode` is not set": "rollout_importance_sampling_threshold",
    "`chord_sft_dataset` is not set": (
        "chord_sft_per_device_train_batch_size chord_enable_phi_function chord_mu_warmup_steps "
        "chord_mu_decay_steps chord_mu_peak chord_mu_valley"
    ),
    "`export_quantization_bit` is not set": (
        "export_quantization_dataset export_quantization_nsamples export_quantization_maxlen"
    ),
}
IGNORED = _by_key(_MODEL | _DATA | _RUN | _ONLINE | _TRL | _OF_REFUSED_FEATURES)

IGNORED_OUTSIDE_TRAINING = _by_key(
    {
        "a model's own files say how it was trained": "finetuning_type stage",
        "it is for training": (
            "use_unsloth enable_liger_kernel shift_attn freeze_vision_tower "
            "freeze_multi_modal_projector freeze_language_model vit_lr aligner_lr"
        ),
        "the model's own context length is the limit": "cutoff_len max_length",
        "this command sizes its own batches": (
            "batch_size per_device_eval_batch_size max_batch_size write_batch_size"
        ),
        "`chat` always streams, and a request says so itself": "stream",
        "each question is scored once, and the result does not vary": "n_avg",
        "the files of results have fixed names": "save_name",
        "this command has one engine": "infer_backend",
    }
)
