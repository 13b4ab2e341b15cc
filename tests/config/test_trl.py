"""The keys of TRL's real config classes, verl's commonest, and keys that nobody has."""

import re
from dataclasses import MISSING, fields
from importlib import import_module

import pytest

from raytune_llm.config import load
from raytune_llm.config.inputs import read_arguments
from raytune_llm.errors import UserError
from tests.config.test_peers import _quiet_surroundings, assert_has, assigned, train, values

__all__ = ["_quiet_surroundings"]

GRPO = "stage=grpo reward_funcs=format"
CLASSES = {
    "SFTConfig": "stage=sft",
    "DPOConfig": "stage=dpo",
    "KTOConfig": "stage=kto",
    "RewardConfig": "stage=rm",
    "GRPOConfig": GRPO,
    "RLOOConfig": GRPO,
    "DistillationConfig": "stage=gkd teacher_model=t",
    "experimental.gkd.GKDConfig": "stage=gkd teacher_model=t",
    "experimental.cpo.CPOConfig": "stage=cpo",
    "experimental.orpo.ORPOConfig": "stage=orpo",
}


def fields_of(name):
    """Those of the class, and of the three that TRL's scripts parse beside it."""
    found = {}
    for each in ("ModelConfig", "ScriptArguments", "DatasetMixtureConfig", name):
        module, _, last = f"trl.{each}".rpartition(".")
        found |= {f.name: f for f in fields(getattr(import_module(module), last)) if f.init}
    return found


def default_of(field):
    return field.default_factory() if field.default is MISSING else field.default


def other_values(field):
    default, kind = default_of(field), str(field.type)
    if choices := field.metadata.get("choices"):
        return [choice for choice in choices if choice != default]
    if "bool" in kind and not isinstance(default, str):
        return [not default]
    if isinstance(default, int | float):
        return [default / 2 or 0.25 if isinstance(default, float) else abs(default) + 2]
    return [0.25 if "float" in kind else 2 if "int" in kind else "other"]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_loads_with_all_its_defaults(name):
    defaults = {key: default_of(field) for key, field in fields_of(name).items()}
    config = load.load_train_config(
        defaults | {"model_name_or_path": "m", "dataset_name": "d"}, assigned(CLASSES[name])
    )
    assert_has(config, "dataset=d do_train=true finetuning_type=full")
    assert config.optimizer.learning_rate == defaults["learning_rate"]


@pytest.mark.parametrize("name", CLASSES)
def test_no_field_is_unknown_or_passes_in_silence(name, caplog):
    base = {"output_dir": "/o", "use_peft": True}
    before = values(train(base, CLASSES[name]))
    shared = {} if name == "SFTConfig" else fields_of("SFTConfig")
    for key, field in fields_of(name).items():
        for value in other_values(field) if shared.get(key) is not field else ():
            caplog.clear()
            try:
                after = values(train(CLASSES[name], base | {key: value}))
            except UserError as error:
                assert not re.search("Unknown option|is an option of", str(error)), key
            else:
                is_ours_already = key in before and before[key] == value
                assert after != before or is_ours_already or key in caplog.text, key


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("use_peft=false", "finetuning_type=full"),
        ("use_peft=true lora_r=4 lora_target_modules=all-linear", "lora_rank=4 lora_target=all"),
        ("load_in_4bit=true load_in_8bit=false", "quantization_bit=4"),
        ("dtype=float16", "torch_dtype=float16"),
        ("dtype=float32 bf16=true", "torch_dtype=bfloat16"),
        ("activation_checkpointing=true", "gradient_checkpointing=true"),
        ("dataset_name=x dataset_config=c dataset_train_split=a", "dataset=x subset=c split=a"),
        ("dataset_name=x eval_strategy=epoch", "eval_dataset=x eval_split=test"),
        ("dataset_name=x eval_strategy=steps dataset_test_split=b", "eval_split=b"),
        ("dataset_name=x dataset_test_split=b", "eval_dataset= eval_split=none"),
        ("max_length=9 truncation_mode=keep_start", "cutoff_len=9 truncation_strategy=right"),
        ("completion_only_loss=false", "loss_scale=all"),
        ("completion_only_loss=false assistant_only_loss=true", "loss_scale=default"),
        ("loss_type=nll shuffle_dataset=false", "disable_shuffling=false"),
        ("train_sampling_strategy=sequential", "disable_shuffling=true"),
        ("dtype=auto val_size=9 do_eval=true do_train=false", "do_train=false"),
        ("stage=dpo use_peft=true label_smoothing=0.1", "dpo_label_smoothing=0"),
        ("stage=dpo use_peft=true label_smoothing=0.1 loss_type=robust", "dpo_label_smoothing=0.1"),
        (f"{GRPO} shuffle_dataset=false", "disable_shuffling=true"),
        (f"{GRPO} mask_truncated_completions=true", "overlong_filter=true"),
        (f"{GRPO} loss_type=sapo sapo_temperature_neg=2", "tau_neg=2 tau_pos=1"),
        (f"{GRPO} multi_objective_aggregation=normalize_then_sum", "scale_rewards=gdpo"),
        (f"{GRPO} normalize_advantages=true", "advantage_estimator=rloo scale_rewards=batch"),
        (f"{GRPO} use_peft=true use_vllm=true", "vllm_mode=colocate"),
        (f"{GRPO} use_peft=false use_vllm=true vllm_mode=server", "use_vllm=false"),
        ("stage=gkd teacher_model_name_or_path=t", "teacher_model=t"),
    ],
)
def test_a_key_keeps_the_meaning_that_it_has_in_trl(given, expected):
    assert_has(train(given), expected)


def test_the_text_column_is_named():
    assert train("dataset_text_field=body").data.columns == {"text": "body"}


def test_trls_defaults_are_told_where_ours_differ(caplog):
    train(f"{GRPO} dataset_name=d temperature=1")
    assert "Translated from TRL" in caplog.text
    assert "finetuning_type is lora here, and full in TRL" in caplog.text
    assert "loss_type is grpo here, and dapo in TRL" in caplog.text
    assert "temperature" not in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("stage=rloo", "advantage_estimator: rloo"),
        ("loss_type=dft", "DFT is not"),
        ("chat_template_path=Qwen/Qwen3-4B", r"\.jinja"),
        (f"{GRPO} beta=0.1 use_bias_correction_kl=true", "no importance ratio"),
        (f"{GRPO} entropy_coef=0.1", "`entropy_coef` cannot"),
        ("use_pfet=true", r"Did you mean `use_peft`\? It sets `finetuning_type`"),
        ("lora_target_module=q", r"`lora_target_modules`\? It sets `lora_target`"),
        ("entropy_coeff=1", r"`entropy_coef`\? There is no entropy bonus"),
        ("pad_tokn=x", r"`pad_token`\? It has no effect"),
        ("Learning_Rate=1", "Did you mean `learning_rate`"),
        ("trainer.total_epochs=1", "--stage grpo"),
        (f"{GRPO} trainer.total_epoch=1", "Did you mean `trainer.total_epochs`"),
        (f"{GRPO} algorithm.kl_ctrl.type=adaptive", "`algorithm.kl_ctrl.type` cannot"),
        (f"{GRPO} actor_rollout_ref.actor.entropy_coeff=0.1", "Only 0"),
        (f"{GRPO} data.train_batch_size=4", "counts prompts"),
    ],
)
def test_what_is_refused_says_what_to_do(given, message):
    with pytest.raises(UserError, match=message):
        train(given)


@pytest.mark.parametrize(
    "key", ["min_completion_length", "top_n", "adam_beta3", "lora_lr", "num_prompts", "entropy"]
)
def test_a_key_that_is_only_spelt_alike_is_not_suggested(key):
    with pytest.raises(UserError) as error:
        train(GRPO, {key: 1})
    advice = "`raytune-llm COMMAND --help WORD` searches the options."
    assert str(error.value) == f"Unknown option `{key}`. {advice}"


def test_verls_grpo_command_line(caplog):
    line = """--stage grpo algorithm.adv_estimator=grpo data.train_files=['a.parquet','b.parquet']
        data.val_files=v.parquet data.train_batch_size=1024 data.max_prompt_length=512
        data.max_response_length=1024 data.filter_overlong_prompts=True data.truncation=error
        actor_rollout_ref.model.path=m actor_rollout_ref.actor.optim.lr=1e-6
        actor_rollout_ref.actor.ppo_mini_batch_size=256 actor_rollout_ref.actor.use_kl_loss=True
        actor_rollout_ref.actor.kl_loss_coef=0.002 actor_rollout_ref.actor.entropy_coeff=0
        actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.n=5
        actor_rollout_ref.rollout.name=vllm trainer.logger=["console","wandb"] trainer.nnodes=1
        trainer.save_freq=-1 trainer.test_freq=5 custom_reward_function.path=r.py"""
    flags = read_arguments(line.split())[1]
    assert_has(
        load.load_train_config(flags),
        "dataset=a.parquet,b.parquet eval_dataset=v.parquet model_name_or_path=m cutoff_len=512 "
        "generation_batch_size=5120 global_batch_size=1280 num_generations=5 beta=0.002 "
        "finetuning_type=full report_to=wandb eval_steps=5 reward_funcs=r.py:compute_score",
    )
    assert "`trainer.nnodes` has no effect" in caplog.text
    off = {"actor_rollout_ref.actor.use_kl_loss": False, "actor_rollout_ref.model.lora_rank": 4}
    assert_has(load.load_train_config(flags, off), "beta=0 finetuning_type=lora lora_rank=4")

    other = {
        "algorithm.adv_estimator": "reinforce_plus_plus_baseline",
        "actor_rollout_ref.actor.clip_ratio_low": 0.1,
    }
    assert_has(
        load.load_train_config(flags, other),
        "advantage_estimator=reinforce_plus_plus kl_in_reward=false epsilon=0.1 epsilon_high=0.2",
    )
    with pytest.raises(UserError, match="Choose one of: grpo, rloo, reinforce_plus_plus_baseline"):
        load.load_train_config(flags, {"algorithm.adv_estimator": "reinforce_plus_plus"})
