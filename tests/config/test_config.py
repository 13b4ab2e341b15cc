import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from docs import options
from raytune_llm import cli, examples
from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_serve_config, load_train_config
from raytune_llm.config.option import options_of
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError
from tests.support.configs import PPO, REQUIRED, from_flags

ROOT = Path(__file__).parents[2]


def test_yaml_json_flags_and_python_give_the_same_config(tmp_path):
    keys = {"learning_rate": 3e-4, "lora_target": ["q_proj", "v_proj"], "disable_shuffling": True}
    expected = load_train_config(REQUIRED, keys)
    assert expected.optimizer.learning_rate == 3e-4
    assert expected.tuning.lora_target == ("q_proj", "v_proj")

    (tmp_path / "c.json").write_text(json.dumps(keys, indent="\t"))
    text = "learning_rate: 3e-4\r\nlora_target: q_proj, v_proj\r\ndisable_shuffling: yes\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode("utf-8-sig"))
    for arguments in (
        [str(tmp_path / "c.json")],
        [str(tmp_path / "c.yaml")],
        ["--learning_rate", "3e-4", "--disable_shuffling", "--lora_target", "q_proj", "v_proj"],
        ["--learning-rate=3e-4", "lora_target=q_proj,v_proj", "disable_shuffling=True"],
        ["--disable_shuffling", "learning_rate=3e-4", "--lora-target", "q_proj,v_proj"],
    ):
        assert from_flags(*arguments) == expected


def test_flags_win_over_the_file_down_to_one_leaf(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "stage: ppo\nreward_model: r\nseed: 1\nbf16: true\n"
        "deployments:\n  policy: {num_replicas: 2, num_cpus: 1}\n"
    )
    flags = ["--seed", "2", "--deployments.policy.num_cpus", "3", "--torch_dtype", "float32"]
    config = from_flags(str(tmp_path / "c.yaml"), *flags)
    policy = config.serving.deployments.policy
    assert (config.run.seed, policy.num_replicas, policy.num_cpus) == (2, 2, 3)
    assert config.model.torch_dtype == "float32"


@pytest.mark.parametrize("text", ["007", "no", "None", "1e3", "x=1", "a, b"])
def test_text_stays_as_it_was_typed(tmp_path, text):
    (tmp_path / "c.yaml").write_text(f"default_system: {text}")
    assert from_flags(str(tmp_path / "c.yaml")).chat.default_system == text
    assert from_flags("--default_system", text).chat.default_system == text


def test_a_later_switch_turns_a_dtype_off_and_a_repeated_flag_is_refused():
    assert load_train_config(REQUIRED, {"fp16": True}, {"fp16": "no"}).model.torch_dtype == "auto"
    with pytest.raises(UserError, match="`dataset` is given twice"):
        from_flags("--dataset", "a.json", "--dataset", "b.json")


def test_grpo_samples_at_the_temperature_that_a_teacher_server_scores_at(caplog):
    keys = {"stage": "grpo", "teacher_model_server": "http://127.0.0.1:8000"}
    assert load_train_config(REQUIRED, keys).rollout.temperature == 1 and not caplog.text


def test_the_default_learning_rate_follows_the_kind_of_tuning():
    assert from_flags().optimizer.learning_rate == 1e-4
    assert from_flags("--finetuning_type", "full").optimizer.learning_rate == 1e-5


@pytest.mark.parametrize(
    "stage", [PPO | {"stage": n} if n in ("ppo", "grpo") else {"stage": n} for n in STAGES]
)
def test_a_recorded_config_loads_as_itself(stage):
    config = load_train_config(REQUIRED, stage)
    assert load_train_config(json.loads(json.dumps(config.flat()))) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lerning_rate": 1}, "Unknown option `lerning_rate`. Did you mean `learning_rate`"),
        ({"lr": 1}, "Did you mean `l"),
        ({"epochs": 1}, "Did you mean `num_train_epochs`"),
        ({**PPO, "deployments.polcy.num_gpus": 1}, "Did you mean `deployments.policy`"),
        ({"kl_coef": 1}, "`kl_coef` is an option of ppo, and the stage is sft"),
        ({"stage": "grpo2"}, "pt, sft, rm, dpo"),
        ({"stage": "ppo"}, "needs `reward_model` or `reward_funcs`"),
        ({"lora_rank": "8.5"}, "`lora_rank` cannot be '8.5'"),
        ({"lora_rank": 0}, "greater than or equal to 1"),
        ({"lora_rank": True}, "`lora_rank` needs a value"),
        ({"learning_rate": "nan"}, "finite"),
        ({"finetuning_type": "qlora"}, "'lora', 'full', 'freeze'"),
        ({"bf16": True, "fp16": True}, "contradicts"),
        ({"val_size": 2, "eval_dataset": __file__}, "exclude each other"),
        ({"val_size": 2.5}, "whole number"),
        ({"eval_steps": 2}, "needs rows to evaluate"),
        ({"dataset": ""}, "`dataset` is required"),
        ({"do_predict": True}, "`do_predict` needs rows to evaluate"),
        ({"report_to": "comet"}, "'tensorboard', 'wandb'"),
        ({"stage": "dpo", "pref_loss": "sigmod"}, "dpo has no `pref_loss` sigmod"),
        ({"stage": "cpo", "pref_loss": "robust"}, "Choose from sigmoid, hinge, ipo"),
        ({"stage": "dpo", "pref_loss": "sigmoid,sft", "loss_weights": "1"}, "needs 2 weight"),
        ({"stage": "dpo", "dpo_label_smoothing": 0.5}, "less than 0.5"),
        ({"stage": "dpo", "shift_attn": True}, "dpo cannot use `shift_attn`"),
        ({"stage": "orpo", "ref_model": "x"}, "an option of dpo, kto, ppo"),
        ({"stage": "kto", "global_batch_size": 1}, "at least 2 rows"),
        ({"deepspeed": "zero4"}, "zero0, zero1"),
        ({"resources_per_worker": "2"}, "Give a mapping"),
        ({"output_dir": "s3://key:secret@bucket/run"}, "would be logged and saved"),
        ({"num_workers": "4-2"}, "rising range"),
        ({"num_workers": 3, "sequence_parallel_size": 2}, "multiple of"),
        ({"resume_only_model": True}, "needs `resume_from_checkpoint`"),
    ],
)
def test_a_bad_option_is_named(keys, message):
    with pytest.raises(UserError, match=message):
        load_train_config(REQUIRED, keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2", "`seed` is given twice"),
        (b"seed: [", "line 1"),
        (b"- seed", "key: value"),
        ("seed: 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_file(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"finetuning_type": "full", "lora_rank": 4}, "lora_rank"),
        ({"stage": "rm", "lora_dropout": 0.1}, "lora_dropout"),
        ({"global_batch_size": 4, "gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
        ({"stage": "dpo", "pref_loss": "ipo", "dpo_label_smoothing": 0.1}, "dpo_label_smoothing"),
        ({"stage": "dpo", "discopop_tau": 0.1}, "discopop_tau"),
        ({"stage": "dpo", "ref_model_quantization_bit": 4}, "ref_model_quantization_bit"),
        ({"stage": "kto", "deployments.reference.num_replicas": 2}, "deployments.reference"),
        ({"stage": "pt", "template": "qwen"}, "template"),
        ({"metric_for_best_model": "accuracy"}, "metric_for_best_model"),
        ({"max_steps": 4, "num_train_epochs": 1}, "num_train_epochs"),
    ],
)
def test_an_option_without_effect_is_reported(keys, unused, caplog):
    load_train_config(REQUIRED, keys)
    assert f"`{unused}` has no effect" in caplog.text


def test_a_deepspeed_file_may_say_auto_but_not_contradict_the_settings(tmp_path):
    file = tmp_path / "ds.json"
    sharding = {"stage": 2, "reduce_bucket_size": "auto"}
    file.write_text(json.dumps({"train_batch_size": "auto", "zero_optimization": sharding}))
    assert read_zero_config(str(file)) == {"zero_optimization": {"stage": 2}}
    for content, message in [
        ({"gradient_clipping": 5}, "max_grad_norm"),
        ({"bf16": True}, "torch_dtype"),
        ({"zero_optimisation": {"stage": 2}}, "zero_optimization.stage"),
        ({"zero_optimization": {"stage": "2"}}, "zero_optimization.stage"),
    ]:
        file.write_text(json.dumps(content))
        with pytest.raises(UserError, match=message):
            read_zero_config(str(file))


def test_a_bad_option_ends_with_status_2_before_anything_slow_is_imported():
    command = [sys.executable, "-X", "importtime", ROOT / "jobs/ppo.py", "--kl_coeff", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    *imports, message = done.stderr.splitlines()
    assert done.returncode == 2
    assert message == "error: Unknown option `kl_coeff`. Did you mean `kl_coef`?"
    imported = {line.rpartition("|")[2].strip() for line in imports}
    assert "yaml" in imported
    assert not imported & {"torch", "transformers", "ray", "numpy"}


def test_help_and_the_manual_list_every_key(capsys):
    for command in ("train", *COMMANDS):
        cli.main([command, "--help", "all"])
    shown, manual = capsys.readouterr().out, (ROOT / "docs/options.md").read_text()
    assert manual == options.page(), "Run `python docs/options.py`."
    for config in (STAGES | COMMANDS).values():
        for key in options_of(config):
            assert f"--{key}" in shown
            assert f"`{key}`" in manual
    cli.main(["sweep", "--help", "all"])
    shown = capsys.readouterr().out
    for option in fields(SweepSettings):
        assert f"--sweep.{option.name}" in shown and f"`sweep.{option.name}`" in manual


def test_the_shipped_configs_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    for stage in STAGES:
        assert load_train_config(read_file(f"jobs/configs/{stage}.yaml")).stage == stage
    assert load_train_config(examples.read_example("ppo"), {"stage": "ppo"}).ppo.ppo_epochs == 2
    assert load_serve_config(read_file(examples.serve_config())).reward.reward_model


@pytest.mark.parametrize(
    ("role", "model"), [("reward", "reward_model"), ("reference", "ref_model")]
)
def test_a_server_warns_of_a_deployment_that_has_no_model(caplog, role, model):
    load_serve_config({"model_name_or_path": "m", f"deployments.{role}.num_replicas": 2})
    (warning,) = caplog.messages
    assert role in warning and f"`{model}` is not set" in warning
