"""The keys of LLaMA-Factory and ms-swift: each works, is ignored, or is refused."""

import json
import logging
import re
import shlex
from dataclasses import asdict, fields
from pathlib import Path

import pytest

from raytune_llm.config import load
from raytune_llm.config.inputs import read_arguments, read_file
from raytune_llm.config.load import load_eval_configs
from raytune_llm.errors import UserError

SPEC = Path(__file__).parents[3] / "shared" / "spec" / "options.md"


def assigned(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


def values(config):
    """Each key's value, secret or not."""
    return {
        key: value
        for section in fields(config)
        for key, value in asdict(getattr(config, section.name)).items()
    } | {"stage": getattr(config, "stage", None)}


def written(value):
    if isinstance(value, tuple):
        return ",".join(map(written, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def train(*layers):
    """Each layer is a mapping, or `key=value` words."""
    layers = [assigned(each) if isinstance(each, str) else each for each in layers]
    return load.load_train_config({"model_name_or_path": "m", "dataset": "d"}, *layers)


def assert_has(config, expected):
    found = values(config)
    assert {key: written(found[key]) for key in assigned(expected)} == assigned(expected.lower())


@pytest.fixture(autouse=True)
def _quiet_surroundings(caplog, monkeypatch, tmp_path):
    caplog.set_level(logging.INFO, "raytune_llm")
    for name in ("USE_MODELSCOPE_HUB", "NPROC_PER_NODE", "NNODES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("raytune_llm.config.option.find_spec", lambda name: name)
    monkeypatch.chdir(tmp_path)


# The whole list

LOADERS = {
    "train": lambda keys: load.load_train_config({"dataset": "d", "output_dir": "/o"}, keys),
    "export": lambda keys: load.load_export_config({"export_dir": "/o"}, keys),
    "chat": load.load_serve_config,
    "eval": lambda keys: load_eval_configs({"task": "mmlu", "save_dir": "/o"}, keys)[0],
}
DPO, PPO = "train rlhf_type=dpo", "train rlhf_type=ppo reward_model=r"
GRPO, GKD = "train rlhf_type=grpo reward_funcs=format", "train rlhf_type=gkd teacher_model=t"
SERVER = f"{GRPO} use_vllm=true vllm_mode=server"

# For a command and the keys beside it: `key=value`, which we spell the same, or
# `key=value>ours`, or `key=value>ours=value`.
WORKS = {
    "train": """
        image_max_pixels=9 image_min_pixels=9 max_pixels=9>image_max_pixels
        image_resolution=512>image_max_pixels=262144 image_resolution=65536>image_max_pixels
        model_name_or_path=x model=x>model_name_or_path adapter_name_or_path=a,b
        checkpoint_dir=a,b>adapter_name_or_path adapters=a>adapter_name_or_path model_revision=v1
        cache_dir=/c hf_hub_token=t hub_token=t>hf_hub_token trust_remote_code=true
        quantization_bit=8 quant_bits=4>quantization_bit rope_scaling=yarn flash_attn=sdpa
        flash_attn=true>flash_attn=fa2 attn_impl=flash_attn>flash_attn=fa2 shift_attn=true
        tuner_type=longlora>shift_attn=true use_unsloth=true tuner_backend=unsloth>use_unsloth=true
        enable_liger_kernel=true use_liger_kernel=true>enable_liger_kernel upcast_layernorm=true
        template=alpaca dataset=a,b dataset=a#7>num_samples=7 dataset_dir=x split=test cutoff_len=99
        max_length=99>cutoff_len truncation_strategy=right train_on_prompt=true mask_history=true
        loss_scale=all loss_scale=last_round default_system=hi system_prompt=hi>default_system
        system=hi>default_system max_samples=5 val_size=9 split_dataset_ratio=0.1>val_size
        packing=true sft_packing=true>packing tokenized_path=/t cache_path=/t>tokenized_path
        preprocessing_num_workers=2 dataset_num_proc=2>preprocessing_num_workers stage=pt
        rlhf_type=kto>stage finetuning_type=full tuner_type=full>finetuning_type
        tuner_type=bone>finetuning_type=miss tuner_type=adalora>finetuning_type
        tuner_type=vera>finetuning_type tuner_type=boft>finetuning_type
        tuner_type=fourierft>finetuning_type tuner_type=ia3>finetuning_type lora_rank=4 lora_alpha=3
        lora_dropout=0.2 lora_target=q,v target_modules=q>lora_target additional_target=n
        modules_to_save=n>additional_target create_new_adapter=true
        resume_lora_training=false>create_new_adapter=true neftune_noise_alpha=5
        neft_alpha=5>neftune_noise_alpha sequence_parallel_size=2 torch_dtype=float32
        use_rslora=true use_dora=true loraplus_lr_ratio=16 lorap_lr_ratio=16>loraplus_lr_ratio
        use_muon=true optimizer=muon>use_muon=true output_dir=/x overwrite_output_dir=true
        resume_from_checkpoint=/c learning_rate=0.5 lr_scheduler_type=cosine warmup_steps=3
        warmup_ratio=0.1>warmup_steps weight_decay=0.1 max_grad_norm=2 num_train_epochs=1
        max_steps=5 per_device_train_batch_size=2 gradient_accumulation_steps=2 logging_steps=5
        save_steps=5 report_to=wandb ppo_logger=wandb>report_to fp16=true>torch_dtype=float16
        bf16=true>torch_dtype=bfloat16 seed=1 deepspeed=zero3_offload ray_num_workers=4>num_workers
    """,
    "train quantization_bit=4": """
        quantization_type=fp4 bnb_4bit_quant_type=fp4>quantization_type double_quantization=false
        bnb_4bit_use_double_quant=false>double_quantization
    """,
    "train truncation_strategy=right": "reserved_label_len=9",
    "train max_steps=5": "streaming=true",
    "train max_steps=5 streaming=true": "buffer_size=9 shuffle_buffer_size=9>buffer_size",
    "train dataset=a,b": "mix_strategy=interleave_over interleave_prob=1,3>interleave_probs",
    "train dataset=a,b mix_strategy=interleave_over": "interleave_probs=1,3",
    "train dataset=a,b interleave_prob=1,3": (
        "stopping_strategy=all_exhausted>mix_strategy=interleave_over"
    ),
    "train tokenized_path=/t": "overwrite_cache=true load_from_cache_file=no>overwrite_cache=true",
    "train finetuning_type=full": "use_galore=true lisa_activated_layers=2",
    "train tuner_type=full lisa_activated_layers=2": "lisa_step_interval=5",
    "train tuner_type=llamapro": "llamapro_num_new_blocks=8 llamapro_num_groups=2",
    "train finetuning_type=oft": """
        oft_rank=4 oft_block_size=8 module_dropout=0.1 oft_target=v_proj>lora_target
    """,
    "train finetuning_type=freeze": """
        freeze_trainable_layers=-1 num_layer_trainable=3>freeze_trainable_layers
        freeze_trainable_modules=mlp name_module_trainable=mlp>freeze_trainable_modules
        use_llama_pro=true
    """,
    "train resume_from_checkpoint=/c": "resume_only_model=true",
    "train val_size=9": """
        do_train=false do_eval=true do_predict=true predict_with_generate=true eval_steps=5
        load_best_model_at_end=true eval_strategy=no>do_eval=false
        evaluation_strategy=steps>eval_steps=500
    """,
    "train stage=rm val_size=9 load_best_model_at_end=true": (
        "metric_for_best_model=accuracy greater_is_better=true"
    ),
    "train val_size=9 predict_with_generate=true": "eval_num_beams=3>num_beams",
    DPO: """
        pref_beta=0.3 dpo_beta=0.3>pref_beta beta=0.3>pref_beta pref_loss=ipo
        loss_type=hinge>pref_loss dpo_label_smoothing=0.1 label_smoothing=0.1>dpo_label_smoothing
        pref_ftx=0.5 rpo_alpha=0.5 ld_alpha=0.5 ref_model=r
    """,
    f"{DPO} loss_type=sigmoid,hinge": "loss_weights=1,2",
    f"{DPO} loss_type=discopop": "discopop_tau=0.1",
    f"{DPO} ref_model=r": """
        ref_model_adapters=a ref_model_checkpoint=a>ref_model_adapters ref_model_revision=v1
        ref_adapters=a>ref_model_adapters ref_model_quantization_bit=4
    """,
    "train rlhf_type=simpo": "cpo_alpha=0.5 simpo_gamma=0.2",
    "train rlhf_type=kto": """
        kto_chosen_weight=2 kto_rejected_weight=2 desirable_weight=2>kto_chosen_weight
        undesirable_weight=2>kto_rejected_weight
    """,
    "train rlhf_type=rm": "center_rewards_coefficient=0.01",
    PPO: """
        reward_model=x reward_model_type=full reward_model_adapters=a reward_model_revision=v1
        reward_model_checkpoint=a>reward_model_adapters reward_adapters=a>reward_model_adapters
        reward_model_quantization_bit=8 ppo_epochs=2 num_ppo_epochs=2>ppo_epochs ppo_buffer_size=2
        ppo_target=6 ppo_score_norm=true ppo_whiten_rewards=true
        whiten_rewards=true>ppo_whiten_rewards kl_coef=0.2 cliprange=0.1 cliprange_value=0.1
        vf_coef=1 gamma=0.9 lam=0.9 missing_eos_penalty=1 response_length=9>max_completion_length
    """,
    f"{PPO} gradient_accumulation_steps=4": "num_mini_batches=2>ppo_buffer_size",
    f"{PPO} log_completions=true": "num_sample_generations=3",
    GRPO: """
        beta=0.3 loss_type=dapo max_completion_length=9 max_new_tokens=9>max_completion_length
        num_generations=4 num_generations_eval=2 num_iterations=2 generation_batch_size=16
        steps_per_generation=2 log_completions=true advantage_estimator=rloo scale_rewards=batch
        kl_in_reward=true epsilon=0.1 epsilon_high=0.3 delta=2 importance_sampling_level=sequence
        top_entropy_quantile=0.2 log_entropy=true dynamic_sample=true reward_funcs=accuracy
        off_policy_sequence_mask_delta=0.5 reward_weights=2 async_generate=true temperature=0.5
        top_p=0.5 top_k=5 teacher_model=t teacher_model_server=http://t
    """,
    f"{GRPO} dynamic_sample=true": "max_resample_times=5",
    f"{GRPO} max_turns=2 multi_turn_scheduler=a:b": "multi_turn_scheduler=c:d max_turns=3",
    f"{GRPO} reward_funcs=soft_overlong soft_cache_length=9": (
        "soft_max_length=99 soft_cache_length=5"
    ),
    f"{GRPO} teacher_model=t": "teacher_kl_coef=2",
    f"""{GRPO} 'teacher_model_server=[{{"url": "http://a", "tags": ["a"]}},
        {{"url": "http://b", "tags": ["b"]}}]'""": "teacher_tag_key=source",
    GKD: """
        beta=0.3 teacher_adapters=a teacher_model_revision=v1 lmbda=1 sft_alpha=1 seq_kd=true
        gkd_logits_topk=5 teacher_deepspeed=zero3 offload_teacher_model=true
    """,
    f"{SERVER} vllm_server_host=h": """
        vllm_mode=colocate vllm_server_host=x vllm_server_port=9 vllm_server_timeout=9
    """,
    f"{SERVER} vllm_server_base_url=http://h": "vllm_server_base_url=http://x",
    "chat": """
        do_sample=true temperature=0.5 top_p=0.5 top_k=5 num_beams=2 max_new_tokens=9
        repetition_penalty=1.1
    """,
    "chat num_beams=2": "length_penalty=2",
    "export": """
        export_dir=/x output_dir=/x>export_dir export_size=2 max_shard_size=500MB>export_size=0.5
    """,
    "export hub_model_id=a/b": "push_to_hub=true",
    "export hub_model_id=a/b push_to_hub=true": "hub_model_id=c/d",
    "eval": "task=ceval task_dir=x seed=1 lang=zh n_shot=0 save_dir=/x split=validation",
}
IGNORED = {
    "train": """
        use_fast_tokenizer=false model_type=llama padding_free=true plot_loss=true disable_tqdm=true
        per_device_eval_batch_size=1 ddp_find_unused_parameters=false compute_dtype=float16
        model_max_length=9 padding_side=left remove_unused_columns=false export_dir=x export_size=1
        hub_model_id=a/b ray_run_name=x ray_storage_path=x placement_strategy=PACK template=llama3
        use_ray=true device_groups=x ray_exp_name=x kt_weight_path=x moe_grouped_gemm=true
    """,
    "train cutoff_len=99": "max_length=9",
    DPO: "ref_model_type=llama teacher_model=t use_vllm=true sleep_level=1",
    PPO: "local_rollout_forward_batch_size=8 reward_template=qwen reward_model_type=llama",
    GKD: "teacher_model_type=llama gc_collect_after_offload=true packing=true",
    GRPO: """
        vllm_server_group_port=9 vllm_tensor_parallel_size=2 vllm_max_model_len=9
        packing=true rlsd_lambda=1 sdar_gate_beta=1
    """,
    "eval": "batch_size=4 download_mode=force_redownload n_avg=3 save_name=x finetuning_type=lora",
}
# After `>`, a part of the advice.
REFUSED = {
    "train": """
        use_hf=false>USE_MODELSCOPE_HUB split_special_tokens=true>rows
        cached_dataset=x>tokenized_path cached_val_dataset=x>eval_dataset
        ignore_pad_token_for_loss=false>never push_to_hub=true>export task=mmlu>eval
        tuner_type=reft>ReFT reft_rank=4>ia3 tuner_type=adapter>lora
        tuner_type=lora_llm>freeze_vision_tower train_mm_proj_only=true>freeze_language_model
        image_do_pan_and_scan=true>crops
        task_type=seq_cls>rm num_labels=2>rm fsdp=full_shard>zero3
        ray_init_kwargs.address=auto>RAY_ADDRESS dataset_dir=REMOTE:a/b>Download
        use_kt=true>KTransformers tensor_model_parallel_size=2>Megatron train_dataset=x>v1
        micro_batch_size=1>per_device_train_batch_size dist_config.name=fsdp2>zero3
    """,
    DPO: "train_on_prompt=true>sft loss_scale=all>last predict_with_generate=true>infer",
    GRPO: "num_beams=2>temperature repetition_penalty=1.2>top_p do_sample=false>temperature",
}
ALREADY_SO = {
    "train": """
        use_hf=true split_special_tokens=false ignore_pad_token_for_loss=true push_to_hub=false
        train_mm_proj_only=false quantization_method=bnb task_type=causal_lm
    """,
    "train rlhf_type=rm": "task_type=seq_cls num_labels=1",
    PPO: "num_mini_batches=1 do_sample=true loss_scale=last_round",
}


def cases(table):
    """The command with its other keys, the key, its value, and what follows `>`."""
    for context, words in table.items():
        for word in words.split():
            given, _, after = word.partition(">")
            yield pytest.param(context, *given.split("="), after, id=word)


def load_in(context, keys):
    command, _, others = context.partition(" ")
    keys = assigned(others) | keys
    return LOADERS[command](keys if "model" in keys else {"model_name_or_path": "m"} | keys)


@pytest.mark.parametrize(("context", "key", "value", "after"), list(cases(WORKS)))
def test_an_option_works(context, key, value, after, caplog):
    ours, _, meant = (after or key).partition("=")
    before = values(load_in(context, {}))[ours]
    caplog.clear()
    config = load_in(context, {key: value})
    assert_has(config, f"{ours}={meant or value}")
    assert values(config)[ours] != before
    assert f"`{key}` has no" not in caplog.text
    assert f"`{ours}` has no" not in caplog.text
    if ours != key and key not in ("bf16", "fp16"):
        assert re.search(rf"-> {ours}\b", caplog.text)


@pytest.mark.parametrize(("context", "key", "value", "_"), list(cases(IGNORED)))
def test_an_option_is_reported_as_having_no_effect(context, key, value, _, caplog):
    assert load_in(context, {key: value}) == load_in(context, {})
    assert f"`{key}` has no effect, because" in caplog.text


@pytest.mark.parametrize(("context", "key", "value", "advice"), list(cases(REFUSED)))
def test_an_option_is_refused_by_name_with_advice(context, key, value, advice):
    with pytest.raises(UserError, match=f"`{key.split('.')[0]}` cannot be used .*{advice}"):
        load_in(context, {key: value})


@pytest.mark.parametrize(("context", "key", "value", "_"), list(cases(ALREADY_SO)))
def test_an_option_may_ask_for_what_happens_anyway(context, key, value, _, caplog):
    assert load_in(context, {key: value}) == load_in(context, {})
    assert f"already so here: {key}" in caplog.text


def test_the_list_has_every_option_of_the_specification():
    if not SPEC.exists():
        pytest.skip("the specification is not beside this checkout")
    text = SPEC.read_text().partition("## Model")[2].partition("## Validity rules")[0]
    named = set(re.findall(r"\*\*([a-z_0-9]+)\*\*", text))
    named |= set(re.findall(r"`([a-z]+_[a-z_]+)`", text)) - {"last_round"}
    for row in text.splitlines():
        cells = row.replace("\\|", "").strip("|").split("|")
        if len(cells) == 5 and "**" in cells[0]:  # the last two are the peers' spellings
            for spelling in re.sub(r"\(.*?\)", "", ",".join(cells[3:])).split(","):
                named |= set(re.findall(r"^[a-z_0-9]+", spelling.strip()))
    named -= {"always", "clashes"}  # remarks in those columns
    assert len(named) > 220
    listed = {case.values[1] for table in (WORKS, IGNORED, REFUSED) for case in cases(table)}
    assert named - listed == set()


# Files, flags and layers


def from_arguments(*arguments):
    path, flags = read_arguments(arguments)
    return load.load_train_config(read_file(path) if path else {}, flags)


def test_each_peers_file_and_flags_give_the_config_that_our_keys_do():
    ours = assigned(
        "model_name_or_path=m stage=dpo dataset=a,b output_dir=/o adapter_name_or_path=l "
        "lora_target=q,v pref_beta=0.3 warmup_steps=0.1 cutoff_len=99 torch_dtype=bfloat16"
    )
    Path("now.yaml").write_text(
        "model_name_or_path: m\nstage: dpo\ndo_train: true\ndataset: a, b  # two\noutput_dir: /o\n"
        "adapter_name_or_path: l\nlora_target: q,v\npref_beta: 3.0e-1\nwarmup_ratio: 0.1\n"
        "cutoff_len: 99\nbf16: true\nresume_from_checkpoint: null\nplot_loss: true\nld_alpha: ~\n"
    )
    swift = {"rlhf_type": "dpo", "model": "m", "dataset": ["a", "b"], "output_dir": "/o"}
    swift |= {"adapters": ["l"], "target_modules": ["q", "v"], "beta": 0.3, "warmup_ratio": 0.1}
    swift |= {"max_length": 99, "torch_dtype": "bfloat16", "attn_impl": None, "warmup_steps": 0}
    Path("swift.json").write_text(json.dumps(swift))
    for line in (
        "now.yaml",
        "swift.json",
        "--stage dpo --model_name_or_path m --do_train --dataset a,b --checkpoint_dir l --bf16 "
        "--lora_target q,v --dpo_beta 0.3 --warmup_ratio 0.1 --cutoff_len 99 --output_dir /o",
        "--rlhf_type dpo --model m --dataset a b --adapters l --target_modules q v --beta 0.3 "
        "--warmup_ratio 0.1 --max_length 99 --torch_dtype bfloat16 --output_dir /o",
    ):
        assert from_arguments(*line.split()) == load.load_train_config(ours)


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ("stage=dpo pref_beta=0.2", "beta=0.3", "pref_beta=0.3"),
        ("rlhf_type=dpo beta=0.2", "dpo_beta=0.3", "pref_beta=0.3"),
        ("rlhf_type=dpo beta=0.2", "stage=kto", "stage=kto pref_beta=0.2"),
        ("stage=dpo", "rlhf_type=rm", "stage=rm"),
        ("stage=dpo", "stage=", "stage=sft"),
        ("model=a", "model_name_or_path=b", "model_name_or_path=b"),
        ("cutoff_len=9", "max_length=99", "cutoff_len=99"),
        ("warmup_steps=5", "warmup_ratio=0.1", "warmup_steps=0.1"),
        ("create_new_adapter=true", "resume_lora_training=true", "create_new_adapter=false"),
        ("pure_bf16=true", "fp16=true", "torch_dtype=float16"),
        ("pissa_init=true", "pissa_init=false", "init_lora_weights=default"),
        ("lora_rank=4 plot_loss=true", "lora_rank=null plot_loss=true", "lora_rank=none"),
        # What the file says would be refused.
        ("attn_impl=other", "flash_attn=sdpa", "flash_attn=sdpa"),
        ("tuner_type=reft", "finetuning_type=full", "finetuning_type=full"),
    ],
)
def test_flags_win_however_either_is_spelled(file, flags, expected):
    assert_has(train(file, flags), expected)


def test_an_ignored_switch_does_not_take_the_next_assignment_for_its_value():
    assert read_arguments(["--plot_loss", "seed=1"])[1] == {"plot_loss": True, "seed": "1"}
    assert read_arguments(["--export_dir", "seed=1"])[1] == {"export_dir": "seed=1"}


# The rules

A_GRPO = "rlhf_type=grpo reward_funcs=format"
A_PPO = "rlhf_type=ppo reward_model=r"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("stage=dpo pref_loss=orpo", "stage=orpo pref_beta=0.1"),
        ("stage=dpo pref_loss=simpo", "stage=simpo pref_beta=0.1 simpo_gamma=0.5 cpo_alpha=0"),
        ("stage=dpo pref_loss=simpo simpo_gamma=2", "stage=simpo simpo_gamma=2"),
        ("rlhf_type=simpo", "pref_beta=2 simpo_gamma=1 cpo_alpha=1"),
        ("rlhf_type=cpo loss_type=simpo", "stage=simpo pref_beta=0.1 simpo_gamma=1 cpo_alpha=1"),
        ("stage=kto pref_loss=sigmoid plot_loss=true", "pref_loss=kto"),
        (f"{A_GRPO} top_k=-1", "top_k=0"),
        (f"{A_GRPO} max_completion_length=1 max_new_tokens=2", "max_completion_length=2"),
        (f"{A_GRPO} max_new_tokens=2 response_length=3", "max_completion_length=3"),
        ("warmup_ratio=0.1 warmup_steps=5", "warmup_steps=5"),
        ("warmup_ratio=0.1 warmup_steps=0", "warmup_steps=0.1"),
        (
            f"{A_PPO} gradient_accumulation_steps=6 num_mini_batches=3",
            "ppo_buffer_size=3 gradient_accumulation_steps=2",
        ),
        (f"{A_PPO} global_batch_size=8 num_mini_batches=4", "global_batch_size=2"),
        ("target_modules=all-linear", "lora_target=all"),
        ("finetuning_type=full checkpoint_dir=c", "model_name_or_path=c adapter_name_or_path="),
        ("tuner_type=longlora", "finetuning_type=lora shift_attn=true"),
        ("deepspeed=examples/deepspeed/ds_z2_offload_config.json", "deepspeed=zero2_offload"),
        ("disable_gradient_checkpointing=true", "gradient_checkpointing=false"),
        ("template=qwen3_vl", "template=none"),
        ("neat_packing=true", "packing=true"),
        ("use_swanlab=true report_to=wandb", "report_to=wandb,swanlab"),
        ("system_prompt=hi|hi", "default_system=hi"),
        ("dataset=a#5,b#5", "dataset=a,b num_samples=5"),
        ("dataset=a#5 num_samples=3", "dataset=a num_samples=3"),
        ("dataset=a,b interleave_prob=1,1", "mix_strategy=interleave_under"),
        ("dataset=a,b stopping_strategy=all_exhausted", "mix_strategy=concat"),
        ("val_dataset=v split_dataset_ratio=0.1", "eval_dataset=v val_size=0"),
        ("val_size=9 eval_strategy=steps logging_steps=7 save_steps=8", "eval_steps=7"),
        ("val_size=9 eval_strategy=steps tuner_type=lora save_steps=8", "eval_steps=8"),
        ("val_size=9 eval_strategy=epoch eval_steps=7", "eval_steps=none"),
        ("rlhf_type=dpo eval_steps=7", "eval_steps=none"),
        (
            "dataset=t split=test do_predict=true plot_loss=true",
            "dataset= eval_dataset=t eval_split=test do_train=false",
        ),
        ("rlhf_type=dpo hub_token=t", "ms_hub_token=t hf_hub_token=none"),
        ("rlhf_type=dpo hub_token=t use_hf=true", "hf_hub_token=t ms_hub_token=none"),
    ],
)
def test_a_rule(given, expected):
    assert_has(train(given), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("stage=dpo pref_beta=0.1 dpo_beta=0.2", "`dpo_beta` contradicts `pref_beta`"),
        ("stage=dpo rlhf_type=kto", "`rlhf_type` contradicts `stage`"),
        ("rlhf_type=sppo", "`rlhf_type` cannot be 'sppo'"),
        ("warmup_ratio=1", "`warmup_ratio` must be at least 0, and below 1"),
        ("attn_impl=other", "`attn_impl` cannot be 'other'. Choose one of: eager"),
        ("system_prompt=a|b", "`system_prompt` gives each dataset"),
        ("system=absent.txt", "absent.txt, which `system` names"),
        ("dataset=a#5,b", "`dataset` cannot .* the same #N"),
        ("val_dataset=a#5", "`val_dataset` cannot .*`max_samples`"),
        ("eval_strategy=often", "`eval_strategy` cannot .* no, steps, epoch"),
        ("finetuning_type=full checkpoint_dir=a,b", "`checkpoint_dir` cannot .* one folder"),
        (f"{A_PPO} gradient_accumulation_steps=4 num_mini_batches=3", "must divide"),
        ("rlhf_type=orpo loss_type=ipo", "`loss_type` cannot .* one loss"),
        ("stage=kto pref_ftx=1 plot_loss=true", "`pref_ftx` cannot"),
        ("use_badam=true fp8=true", "(?s)`use_badam` cannot.*`fp8` cannot"),
        # Our own configs keep their stricter rules.
        ("stage=sft pref_beta=0.2", "`pref_beta` is an option of dpo"),
        ("dpo_beta=0.2", "and the stage is sft"),
        ("image_min_pixels=9 image_max_pixels=8", "`image_min_pixels` cannot be more"),
        ("eval_steps=5", "`eval_steps` needs rows"),
        ("stage=gkd teacher_model=t packing=true", "`packing` needs to know the completions"),
    ],
)
def test_what_cannot_be_translated_is_named(given, message):
    with pytest.raises(UserError, match=message):
        train(given)


def test_colocate_is_a_policy_inside_the_workers():
    assert "policy" in train(A_GRPO).deployed
    config = train(f"{A_GRPO} use_vllm=true vllm_mode=colocate")
    assert "policy" in config.roles
    assert "policy" not in config.deployed


def test_a_rollout_server_is_kept_only_for_a_lora(caplog):
    server = f"{A_GRPO} use_vllm=true vllm_mode=server vllm_server_host=h"
    assert train(server).servers.rollout_url == "http://h:8000"
    assert "not `swift rollout`" in caplog.text
    assert "policy" in train(f"{server} tuner_type=full").deployed
    assert "`vllm_server_host` has no effect" in caplog.text


def test_a_list_of_rollout_servers_is_kept_only_if_it_has_one(caplog):
    server = assigned(f"{A_GRPO} use_vllm=true vllm_mode=server")
    one = train(server | {"vllm_server_host": ["h"], "vllm_server_port": ["9"]})
    assert one.servers.rollout_url == "http://h:9"
    assert "policy" in train(server | {"vllm_server_host": ["g", "h"]}).deployed
    assert "several servers, so Ray Serve samples" in caplog.text


def test_swifts_launch_variables_count_the_workers(monkeypatch, caplog):
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert train(A_GRPO).cluster.most_workers == 4
    assert "NPROC_PER_NODE -> num_workers: 4" in caplog.text
    monkeypatch.setenv("NNODES", "2")
    assert train(A_GRPO).cluster.most_workers == 8
    assert train(A_GRPO, "num_workers=2").cluster.most_workers == 2
    assert train("stage=dpo").cluster.most_workers is None
    monkeypatch.setenv("NNODES", "many")
    with pytest.raises(UserError, match="NNODES is 'many'"):
        train(A_GRPO)


def test_a_tuners_own_keys_become_its_peft_config(caplog):
    config = train("tuner_type=vera vera_rank=4 boft_block_size=2")
    assert written(config.tuning.peft_config["r"]) == "4"
    assert "`boft_block_size` has no effect" in caplog.text


def test_files_are_read_where_a_peer_would_read_them():
    Path("system.txt").write_text("Be brief.")
    assert train("system=system.txt").chat.default_system == "Be brief."
    assert train({"system": r"a\nb"}).chat.default_system == "a\nb"
    Path("rows#2").touch()
    assert_has(train("dataset=rows#2"), "dataset=rows#2 num_samples=none")


def test_columns_are_turned_round_for_swift_alone(caplog):
    # Both sides are names of our fields, so the rows' reader could not tell which way they go.
    columns = {"input": "query", "output": "response"}
    assert train({"columns": columns}).data.columns == columns
    swift = {"tuner_type": "lora", "columns": json.dumps(columns | {"answer": "solution"})}
    assert train(swift).data.columns == {"prompt": "input", "response": "output"}
    assert "`columns.answer` has no effect" in caplog.text


def test_a_plugins_rewards_are_found_without_running_it():
    Path("p.py").write_text("raise SystemExit\norms['short'] = Short\n")
    config = train("rlhf_type=grpo external_plugins=p.py reward_funcs=short,format")
    assert config.rewards.reward_funcs == ("p.py:Short", "format")
    with pytest.raises(UserError, match=r"p\.py registers none"):
        train(f"{A_GRPO} external_plugins=p.py")


@pytest.mark.parametrize("line", ["import os, swift.utils", "from swift.rewards import orms"])
def test_a_plugin_that_imports_swift_needs_it_installed(line, monkeypatch):
    Path("p.py").write_text(f"{line}\norms['short'] = Short\n")
    given = "rlhf_type=grpo external_plugins=p.py reward_funcs=short"
    monkeypatch.setattr("raytune_llm.config.peers.plugins.find_spec", lambda name: name)
    assert train(given).rewards.reward_funcs == ("p.py:Short",)
    monkeypatch.setattr("raytune_llm.config.peers.plugins.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"p\.py imports ms-swift.* give p\.py:Short"):
        train(given)


# What is printed


def test_our_own_keys_print_nothing(caplog):
    train("stage=dpo pref_beta=0.2 bf16=true lora_target=all")
    assert not caplog.text


def test_each_translation_is_printed_but_no_secret(caplog):
    train("model=m hub_token=secret swanlab_api_key=secret resume_lora_training=false")
    assert "model -> model_name_or_path" in caplog.text
    assert "resume_lora_training -> create_new_adapter: true" in caplog.text
    assert "secret" not in caplog.text


def test_a_default_that_differs_is_told_unless_the_key_is_set(caplog):
    train("rlhf_type=dpo tuner_type=full weight_decay=0")
    assert "lr_scheduler_type is linear here, and cosine in ms-swift" in caplog.text
    assert "weight_decay" not in caplog.text
    assert "lora_alpha" not in caplog.text
    train("stage=ppo reward_model=r plot_loss=true")
    assert "kl_coef is 0.05 here, and 0.2 in LLaMA-Factory" in caplog.text


def test_a_sweep_gets_our_key_names_and_keeps_the_loss_as_a_key():
    keys = load.merged_keys([assigned("rlhf_type=dpo model=m loss_type=simpo eval_steps=5")])
    assert keys == assigned("stage=dpo model_name_or_path=m pref_loss=simpo eval_steps=5")


# The other commands


@pytest.mark.parametrize(
    ("loader", "given", "expected"),
    [
        (
            load.load_export_config,
            "model_name_or_path=m checkpoint_dir=a finetuning_type=lora template=llama3 "
            "export_dir=x export_device=cpu export_legacy_format=false export_hub_model_id=o/n",
            "adapter_name_or_path=a template=none push_to_hub=true hub_model_id=o/n",
        ),
        (
            load.load_export_config,
            "model=m adapters=a merge_lora=true output_dir=x max_shard_size=2GB",
            "model_name_or_path=m adapter_name_or_path=a export_dir=x export_size=2",
        ),
        (
            load.load_serve_config,
            "model_name_or_path=m checkpoint_dir=c finetuning_type=full infer_dtype=float16",
            "model_name_or_path=c adapter_name_or_path= torch_dtype=float16",
        ),
        (
            load.load_serve_config,
            "model=m adapters=a infer_backend=pt stream=true system=hi",
            "adapter_name_or_path=a adapters={} infer_backend=huggingface default_system=hi",
        ),
        (
            load.load_infer_config,
            "model=m val_dataset=v#5 result_path=r.jsonl max_batch_size=4",
            "dataset=v max_samples=5 output_file=r.jsonl",
        ),
        (
            lambda keys: load_eval_configs(keys)[0],
            "model=m checkpoint_dir=a finetuning_type=lora task=mmlu_test template=fewshot",
            "model_name_or_path=m adapter_name_or_path=a task=mmlu_test template=fewshot",
        ),
    ],
)
def test_the_other_commands_take_the_peers_key_names(loader, given, expected):
    assert_has(loader(assigned(given)), expected)


@pytest.mark.parametrize("adapters", [{"x": "a"}, "{x: a}", "x: a"])
def test_serve_keeps_its_own_named_adapters(adapters):
    config = load.load_serve_config({"model": "m", "adapters": adapters})
    assert (config.served.adapters, config.model.adapter_name_or_path) == ({"x": "a"}, ())


def test_serve_does_not_take_a_reward_model_for_one_that_writes():
    with pytest.raises(UserError, match=r"`stage` cannot .*`reward_model`"):
        load.load_serve_config(assigned("model_name_or_path=m stage=rm"))
