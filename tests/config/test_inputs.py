"""Config files and flags that are malformed, hostile in size, or in another case."""

import tracemalloc

import pytest

from raytune_llm.config.inputs import read_arguments, read_file
from raytune_llm.config.load import load_serve_config, load_train_config
from raytune_llm.config.option import choices_of, options_of
from raytune_llm.config.parse import parse
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepConfig
from raytune_llm.errors import UserError
from tests.support.configs import PPO, REQUIRED, from_flags

SECRET = "hf_Zebra123"
BRACKETS = "[" * 1000 + "]" * 1000


def aliases(levels, item="[{}]"):
    """Each level holds the one before it nine times."""
    lines = [f"a{n}: &a{n} {item.format(','.join([f'*a{n - 1}'] * 9))}" for n in range(1, levels)]
    return "{" + ", ".join(["a0: &a0 {x: lol}", *lines]) + "}"


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        from_flags(*map(str, arguments))
    assert len(str(caught.value)) < 500 and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("c.yaml", f"seed: 1\nhf_hub_token: {SECRET}: x", "line 2"),
        ("c.yaml", f'hf_hub_token: "{SECRET}\nseed: 1', "line 1"),
        ("c.yaml", f"seed: 1\n hf_hub_token: {SECRET}", "line 2"),
        ("c.yaml", f"seed: 1\n\thf_hub_token: {SECRET}", "line 2"),
        ("c.yaml", f"hf_hub_token: *{SECRET}", "undefined alias (line 1"),
        ("c.yaml", f"hf_hub_token: !{SECRET}!x y", "line 1"),
        ("c.yaml", f"seed: 1\nhf_hub_token: {SECRET}\x07", "line 2"),
        ("c.yaml", f"seed: 1\nhf_hub_token: !{SECRET}", "line 2 has a value that starts with"),
        ("c.yaml", f"hf_hub_token: &{SECRET}\nseed: 1", "line 1 has a value that starts with"),
        ("c.yaml", f'hf_hub_token: "\\U99999999{SECRET}"', "names no character"),
        ("c.yaml", f"stage: dpo\npref_loss: a\n  {SECRET.lower()}", "`pref_loss` a..."),
        ("c.yaml", f"hf_hub_token: {{{{{SECRET}}}}}", "used as a key"),
        ("c.yaml", f"hf_hub_token: [{SECRET}]", "`hf_hub_token` cannot be"),
        ("c.yaml", f"lora_target:\n  hf_hub_token: {SECRET}", "`lora_target` cannot be a mapping"),
        ("c.yaml", f"seed: 1\n  hf_hub_token {SECRET}", "`seed` cannot be '1...'"),
        ("c.yaml", f"{{hf_hub_token:{SECRET}}}", "Did you mean `hf_hub_token`"),
        ("c.json", f'{{"hf_hub_token": {SECRET}}}', "line 1"),
    ],
)
def test_a_slip_in_a_file_does_not_show_its_token(tmp_path, name, text, says):
    (tmp_path / name).write_text(text)
    message = refusal(tmp_path / name)
    assert says in message and SECRET not in message


@pytest.mark.parametrize(
    "arguments",
    [
        [f"--hf_hub_token:{SECRET}"],
        ["--seed", "1", "-hf_hub_token", SECRET],
        ["--peft_config", f"{{token: {SECRET}"],
        ["--peft_config", f"token={SECRET}"],
        ["c.yaml", f"hf_hub_token:{SECRET}"],
    ],
)
def test_a_slip_in_a_flag_does_not_show_its_token(arguments):
    assert SECRET not in refusal(*arguments)


@pytest.mark.parametrize("item", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_that_multiply_are_refused_before_they_are_expanded(tmp_path, item):
    text = aliases(7, item)
    (tmp_path / "c.yaml").write_text(f"lora_rank: {text}")
    tracemalloc.start()
    try:
        assert "aliases" in refusal(tmp_path / "c.yaml")
        assert "aliases" in refusal("--peft_config", text)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", f"seed: {BRACKETS}"),
        ("c.json", f'{{"seed": {BRACKETS}}}'),
        ("c.json", '{"seed": ' * 500 + "1" + "}" * 500),
        ("c.yaml", "seed: &a [*a]"),
        ("c.yaml", "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))),
        ("c.yaml", "peft_config" + ".a" * 400 + ": 1"),
        ("c.json", '{"peft_config": {"a' + ".a" * 3000 + '": 1}}'),
    ],
    ids=["yaml", "json", "json objects", "cycle", "chain", "dots", "inner dots"],
)
def test_deep_nesting_in_a_file_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "nested too deeply" in refusal(tmp_path / name)


def test_deep_nesting_in_a_flag_or_a_named_file_is_refused(tmp_path):
    (tmp_path / "ds.json").write_text(BRACKETS)
    assert "nested too deeply" in refusal("--peft_config", BRACKETS)
    assert "nested too deeply" in refusal("--peft_config" + ".a" * 2000, "1")
    assert "nested too deeply" in refusal("--deepspeed", tmp_path / "ds.json")
    assert "must be a URL" in refusal("--stage", "gkd", "--teacher_model_server", BRACKETS)


def test_a_long_value_or_key_is_shortened_in_its_error():
    assert "`seed` cannot be 'xxx" in refusal("--seed", "x" * 10**5)
    assert "Unknown option `xxx" in refusal("--" + "x" * 10**5, "1")


def test_a_dot_in_a_name_does_not_nest_it():
    ranks, notes = {"model.layers.0.mlp.up_proj": 4, ".*v_proj": 2}, {"a.txt": "x", 1: "y"}
    file = {
        "peft_config": {"rank_pattern": ranks, "alpha_pattern.q_proj": 8},
        "chat_template_kwargs": {"notes": notes},
        "resources_per_worker": {"node:10.0.0.1": 0.5},
        "deployments": {"policy.num_replicas": 2},
    }
    config = load_train_config(REQUIRED, PPO, file, {"peft_config.rank_pattern.k_proj": 16})
    assert config.tuning.peft_config == {
        "rank_pattern": ranks | {"k_proj": 16},
        "alpha_pattern": {"q_proj": 8},
    }
    assert config.chat.template_kwargs == {"notes": notes}
    assert config.cluster.resources_per_worker == {"node:10.0.0.1": 0.5}
    assert config.deployments.policy.num_replicas == 2

    file = {"model_name_or_path": "base", "adapters": {"qwen2.5-sql": "one"}}
    config = load_serve_config(file, read_arguments(["--adapters.v1.2", "other"])[1])
    assert config.served.adapters == {"qwen2.5-sql": "one", "v1.2": "other"}


def test_anchors_and_merge_keys_work(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "lora_rank: &rank 4\nlora_alpha: *rank\ndeployments:\n"
        "  policy: &usual {num_replicas: 2, num_cpus: 1}\n"
        "  reference: *usual\n  reward: {num_cpus: 3, <<: *usual}\n"
    )
    config = load_train_config(REQUIRED, PPO, read_file(tmp_path / "c.yaml"))
    roles = config.serving.deployments
    assert config.tuning.lora_alpha == 4 and roles.reference == roles.policy
    assert (roles.reward.num_replicas, roles.reward.num_cpus) == (2, 3)


@pytest.mark.parametrize(
    "flags",
    [
        "--stage SFT --finetuning_type LoRA --lora_target ALL --template ChatML --deepspeed ZeRO2",
        "--stage DPO --pref_loss Sigmoid,SFT --optim AdamW_HF --report_to None",
        "--stage DPO --pref_loss ORPO --val_size 2 --eval_strategy Epoch",
        "--rlhf_type GRPO --tuner_type LongLoRA --reward_funcs Accuracy Format --attn_impl SDPA",
        "--finetuning_type VeRA --vera_rank 4 --template Qwen3 --torch_dtype BFloat16",
    ],
)
def test_a_choice_may_be_written_in_any_case(flags):
    def outcome(text):
        try:
            return from_flags(*text.split())
        except UserError as error:
            return str(error)

    assert outcome(flags) == outcome(flags.lower())


def test_so_may_every_listed_choice():
    for stage in STAGES.values():
        for key, option in options_of(stage).items():
            for choice in choices_of(option):
                assert parse(stage, REQUIRED | {key: choice.upper()}) == parse(
                    stage, REQUIRED | {key: choice}
                )
    assert parse(SweepConfig, {"sweep": {"mode": "MAX"}}).own.sweep.mode == "max"
    served = load_serve_config({"model_name_or_path": "m", "infer_backend": "HuggingFace"})
    assert served.sampler.infer_backend == "huggingface"


def test_names_keep_their_case():
    _, flags = read_arguments(["--lora_target", "Wqkv", "--reward_funcs", "Format,My.py:Score"])
    config = load_train_config(REQUIRED, PPO, flags, {"template": "Mine.jinja"})
    assert config.tuning.lora_target == ("Wqkv",) and config.chat.template == "Mine.jinja"
    assert config.rewards.reward_funcs == ("format", "My.py:Score")
