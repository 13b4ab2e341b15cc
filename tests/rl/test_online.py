"""What the online stages share: fresh weights, overlap, evaluation and resuming."""

import json
import shutil
import threading
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from raytune_llm.config.load import load_train_config
from raytune_llm.errors import UserError
from raytune_llm.models.decoder import Decoder
from raytune_llm.training.learner import Learner
from tests.support.online import Scripted, column, read_completions, scorer, with_services
from tests.support.runs import weights_of


@pytest.mark.parametrize(
    ("finetuning_type", "reference"),
    [
        ("lora", {}),
        ("full", {"local": True}),
        pytest.param("lora", {"local": True}, marks=pytest.mark.exhaustive),
        pytest.param("full", {}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_grpos_sampler_and_reference_agree_with_the_trainer(
    train, monkeypatch, finetuning_type, reference
):
    monkeypatch.setattr("raytune_llm.rl.weight_sync._BUCKET_BYTES", 4000)
    keys = {"temperature": 0.6, "top_k": 40, "top_p": 0.9, "deployments": {"reference": reference}}
    sft = train("sft", "sft", lora_dropout=0.3)
    folder = train("grpo", model_name_or_path=sft, finetuning_type=finetuning_type, **keys)
    first, *later = column(folder, "kl")
    assert first == pytest.approx(0, abs=1e-8) and min(later) > 1e-3
    assert max(column(folder, "sampler_gap")) < 1e-4
    assert all(
        len(column(folder, f"time/{n}")) == 3
        for n in ("weights", "sampling", "scoring", "training")
    )


@pytest.mark.parametrize(
    ("finetuning_type", "overlaps"),
    [("lora", True), pytest.param("full", False, marks=pytest.mark.exhaustive)],
)
def test_grpo_raises_a_toy_reward_on_held_out_prompts(train, finetuning_type, overlaps):
    reward = with_services(reward=scorer(lambda text: sum(map(str.isdigit, text))))
    keys = {"max_steps": 12, "num_generations": 8, "global_batch_size": 64, "val_size": 3}
    keys |= {"eval_on_start": True, "eval_steps": 6, "lr_scheduler_type": "constant"}
    keys |= {"async_generate": overlaps, "do_predict": True, "load_best_model_at_end": True}
    folder = train(
        "grpo", adjust=reward, finetuning_type=finetuning_type, learning_rate=2e-2, **keys
    )
    before, *_, after = column(folder, "eval_reward")
    assert after > 2 * before > 0
    lines = (folder / "generated_predictions.jsonl").read_text().splitlines()
    rewards = [json.loads(line)["total_reward"] for line in lines]
    assert len(rewards) == 24 and fmean(rewards) == max(column(folder, "eval_reward"))


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        ("ppo", {"ppo_whiten_rewards": True}),
        ("grpo", {"num_iterations": 2, "steps_per_generation": 2, "top_entropy_quantile": 0.5}),
        ("grpo", {"loss_type": "real", "num_iterations": 2}),
        ("grpo", {"loss_type": "fipo", "num_iterations": 2, "scale_rewards": "gdpo"}),
        ("gkd", {"sft_alpha": 0.3}),
    ],
)
def test_on_fixed_rollouts_the_micro_batch_size_does_not_matter(train, stage, keys):
    keys = keys | {"learning_rate": 1e-3, "max_steps": 2}
    runs = [
        train(stage, str(n), with_services(policy=Scripted()), max_tokens_per_pass=n, **keys)
        for n in (1, 4096)
    ]
    for key in ("loss", "grad_norm"):
        assert column(runs[0], key) == pytest.approx(column(runs[1], key), abs=1e-5, rel=1e-5)
    torch.testing.assert_close(*map(weights_of, runs), atol=1e-4, rtol=0)


def test_a_groups_prompt_is_computed_once_in_sampling_in_the_reference_and_in_training(
    train, monkeypatch
):
    micro_batches, computed, call = [], [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda s, b, *r: micro_batches.append(len(b.ids)) or call(s, b, *r)
    )

    def adjust(context):
        runner = context.services.policy.engine.runner
        run = runner.run
        runner.run = lambda works: (
            computed.extend(w.chunk.stop - w.chunk.start for w in works) or run(works)
        )
        return context

    (tokens,) = column(train("grpo", adjust=adjust, max_steps=1), "tokens")
    assert [size for size in micro_batches if size > 2] == [tokens, tokens]
    assert tokens - 15 <= sum(computed) <= tokens  # a completion's last token is never read


def test_a_step_samples_once_for_all_of_its_updates(train, monkeypatch):
    sizes, update, policy = [], Learner.forward_backward, Scripted()

    def counted(self, groups, loss, skipped=()):
        sizes.append(sum(len(group.completions) for group in (*groups, *skipped)))
        return update(self, groups, loss, skipped=skipped)

    monkeypatch.setattr(Learner, "forward_backward", counted)
    keys = {
        "global_batch_size": 4,
        "generation_batch_size": 12,
        "num_iterations": 2,
        "max_steps": 1,
    }
    folder = train("grpo", adjust=with_services(policy=policy, reward=scorer(len)), **keys)
    assert len(policy.asked) == 12 and sizes == [0, *[4] * 6]
    assert column(folder, "clip_ratio/region_mean")[0] > 0


@pytest.mark.parametrize(
    ("most", "expected"),
    [pytest.param(1, [0, 1, 1, 1, 1], marks=pytest.mark.exhaustive), (3, [0, 1, 2, 3, 1])],
)
def test_staleness_is_bounded_and_shows_as_a_gap(train, most, expected):
    folder = train("grpo", async_generate=True, max_staleness=most, max_steps=5)
    assert column(folder, "staleness") == expected
    assert [gap > 1e-3 for gap in column(folder, "sampler_gap")] == list(map(bool, expected))


@pytest.mark.parametrize("stage", ["ppo", "grpo", "gkd"])
def test_the_next_step_is_sampled_while_this_one_trains(train, monkeypatch, stage):
    both, policy, update = threading.Barrier(2, timeout=60), Scripted(), Learner.forward_backward
    met = []

    def sample(requests, version):
        if policy.asked:
            met.append(both.wait())
        return policy.sample(requests, version)

    def updating(self, groups, loss, **keys):
        if groups and len(met) < 2:
            met.append(both.wait())
        return update(self, groups, loss, **keys)

    monkeypatch.setattr(Learner, "forward_backward", updating)
    spy = SimpleNamespace(is_shared=False, publish=policy.publish, sample=sample, sleep=bool)
    keys = {"lmbda": 1} if stage == "gkd" else {}
    train(stage, adjust=with_services(policy=spy), async_generate=True, max_steps=2, **keys)
    assert sorted(met) == [0, 1]


def test_dynamic_sampling_replaces_groups_whose_rewards_are_equal(train, caplog):
    reward = SimpleNamespace(
        score=lambda chats: [
            scorer(len if "red" in c.messages[0]["content"] else bool).score([c])[0] for c in chats
        ]
    )
    keys = {"dynamic_sample": True, "global_batch_size": 9, "log_completions": True, "max_steps": 2}
    folder = train("grpo", adjust=with_services(policy=Scripted(), reward=reward), **keys)
    for logged in read_completions(folder):
        assert len(logged["prompt"]) == 9 and all(
            "red" in p[0]["content"] for p in logged["prompt"]
        )
    assert max(column(folder, "sampled_groups")) > 3 and "unequal" not in caplog.text


def test_equal_rewards_give_no_gradient_and_a_warning(train, caplog):
    services = with_services(reward=scorer(lambda _: 0.1))
    folder = train("grpo", adjust=services, dynamic_sample=True, beta=0, max_completion_length=2)
    assert column(folder, "loss") == column(folder, "grad_norm") == [0, 0, 0]
    for warning in ("trains on its first batch", "groups have equal rewards", "are truncated"):
        assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        (
            "ppo",
            {"ppo_target": 1, "kl_coef": 5, "ppo_score_norm": True, "val_size": 2, "eval_steps": 1},
        ),
        ("grpo", {"dynamic_sample": True, "global_batch_size": 9}),
        ("gkd", {}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, stage, keys):
    keys = keys | {"max_steps": 4, "save_steps": 2, "log_completions": True}
    services = with_services(reward=scorer(lambda text: float("a" in text or "e" in text)))
    whole = train(stage, "whole", services if stage == "grpo" else lambda context: context, **keys)
    stopped = shutil.copytree(whole, tmp_path / "stopped")
    shutil.rmtree(stopped / "checkpoint-4")
    (stopped / "all_results.json").unlink()
    train(stage, "stopped", services if stage == "grpo" else lambda context: context, **keys)
    assert read_completions(stopped) == read_completions(whole)
    assert column(stopped, "objective/kl_coef") == column(whole, "objective/kl_coef")
    torch.testing.assert_close(weights_of(stopped), weights_of(whole), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("stage", "keys", "message"),
    [
        ("ppo", {"reward_model": []}, "needs `reward_model` or `reward_funcs`"),
        ("ppo", {"reward_model_type": "api"}, "needs an http"),
        ("ppo", {"reward_model": "http://me:key@127.0.0.1/"}, "`server_api_key`"),
        ("ppo", {"reward_weights": "1,2"}, "needs 1 weight"),
        ("grpo", {"reward_funcs": "acuracy"}, "There is no reward"),
        ("grpo", {"reward_funcs": "soft_overlong"}, "`soft_cache_length` below 12"),
        ("grpo", {"num_generations": 1}, "2 or more"),
        ("grpo", {"num_generations": 4}, "not whole groups"),
        ("grpo", {"generation_batch_size": 21}, "Give a multiple"),
        ("grpo", {"truncation_strategy": "right"}, "keep a prompt's end"),
        ("grpo", {"teacher_model": "t", "loss_type": "real"}, "cannot use"),
        ("grpo", {"multi_turn_scheduler": "a.py:b"}, "needs `max_turns`"),
        ("grpo", {"use_vllm": True}, "go together"),
        ("grpo", {"use_vllm": True, "vllm_mode": "server"}, "needs `vllm_server_host`"),
        ("gkd", {"teacher_model_server": "http://127.0.0.1"}, "exclude each other"),
        ("gkd", {"teacher_model": None, "teacher_model_server": "http://127.0.0.1"}, "topk"),
        ("gkd", {"teacher_model": None, "teacher_model_server": "127.0.0.1:80"}, "must be a URL"),
        ("gkd", {"teacher_model": None, "teacher_model_server": "[]"}, "must be a URL"),
        (
            "gkd",
            {"teacher_model": None, "teacher_model_server": [{"url": "http://a"}] * 2},
            "`tags`",
        ),
    ],
)
def test_keys_that_cannot_work_are_refused(stage_keys, stage, keys, message):
    with pytest.raises(UserError, match=message):
        load_train_config(stage_keys[stage], keys)


def test_keys_without_effect_are_named(stage_keys, caplog):
    keys = {
        "teacher_deepspeed": "zero3",
        "tau_pos": 2,
        "max_staleness": 2,
        "cosine_max_len": 9,
        "max_turns": 2,
        "vllm_server_port": 1,
    }
    load_train_config(stage_keys["grpo"], keys)
    assert {record.args[0] for record in caplog.records} == set(keys)
