"""Episodes of several turns, with a scheduler that replies in between."""

import json
from dataclasses import replace

import pytest

from raytune_llm.config.load import load_train_config
from raytune_llm.data.groups import Example, Group
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Sample
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.rewards.trajectory import Trajectory
from raytune_llm.rl.turns import Turns
from raytune_llm.training.job import prepare_job
from tests.support import tiny
from tests.support.online import Scripted, own_code, trained_groups, with_services

SCHEDULERS = """
class Memory:
    pass

def tool(episode):
    episode.info.setdefault("memory", Memory())
    episode.info["total_reward"] = episode.turn + episode.columns["bonus"]
    if calls := episode.messages[-1].get("tool_calls"):
        return [{"role": "tool", "content": str(2 * calls[0]["function"]["arguments"]["n"])}]

async def hint(episode):
    episode.info["total_reward"] = len(episode.messages[-1]["content"])
    return " Wait,"

def verbose(episode):
    episode.info["total_reward"] = 7 if episode.is_last else None
    return "long " * 200

def broken(episode):
    return [{"role": "narrator", "content": "?"}]
"""


@pytest.fixture
def conversed(train, tmp_path, monkeypatch):
    """Gives the run's first log line, the first group that was trained, and the tokenizer."""
    tokenizer, trained = tiny.make_tokenizer(tiny.WITH_TOOLS), trained_groups(monkeypatch)
    row = {"prompt": "Twice 21?", "tools": [{"name": "twice"}], "bonus": 10}
    given = {
        "model_name_or_path": tiny.save_model(tmp_path / "model", None, tokenizer),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", [row]),
        "reward_model": [],
        "reward_funcs": "environment",
        "max_completion_length": 60,
        "max_turns": 3,
        "max_steps": 1,
    }

    def run(scheduler, policy=None, **keys):
        keys["multi_turn_scheduler"] = f"{own_code(tmp_path, SCHEDULERS)}:{scheduler}"
        services = {"policy": Scripted(lambda request: policy(tokenizer.decode(request.prompt)))}
        run.folder = train(
            "grpo", adjust=with_services(**services if policy else {}), **given | keys
        )
        (logged,) = tiny.read_log(run.folder)
        return logged, trained[0].completions[0]

    run.ids = lambda text: tokenizer.encode(text, add_special_tokens=False)
    return run


def test_a_tools_result_is_masked_and_the_sampled_ids_are_trained(conversed):
    """The template would write the call with other spaces."""
    call, answer = (
        conversed.ids('{"name": "twice", "arguments": {"n":21}}<|end|>'),
        conversed.ids("42<|end|>"),
    )
    logged, completion = conversed("tool", lambda prompt: answer if "tool\n42" in prompt else call)
    between = conversed.ids("\n<|start|>tool\n42<|end|>\n<|start|>assistant\n")
    assert completion.ids == call + between + answer
    assert completion.weights == [1] * len(call) + [0] * len(between) + [1] * len(answer)
    assert (logged["reward"], logged["completions/mean_turns"]) == (12, 2)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({}, "abc Wait,abc Wait,abc<|end|>"),
        ({"completion_length_limit_scope": "total", "max_completion_length": 5}, "abc Wait,ab"),
    ],
)
def test_a_text_goes_on_in_the_models_turn_until_a_limit(conversed, keys, text):
    logged, completion = conversed("hint", lambda _: conversed.ids("abc<|end|>"), **keys)
    assert completion.ids == conversed.ids(text) and completion.weights[2:10] == [1, *[0] * 6, 1]
    assert logged["reward"] == len(text.removesuffix("<|end|>"))
    assert logged["completions/clipped_ratio"] == bool(keys)


@pytest.mark.parametrize(
    ("scheduler", "keys", "reason"),
    [
        ("hint", {}, "max_turns"),
        ("hint", {"max_completion_length": 2}, "length"),
        ("tool", {"max_turns": 1}, "stop"),  # it has no reply to the last turn
    ],
)
def test_the_log_says_which_limit_ended_an_episode(conversed, scheduler, keys, reason):
    said = conversed.ids("abc<|end|>")
    logged, _ = conversed(scheduler, lambda _: said, log_completions=True, **keys)
    record = json.loads((conversed.folder / "completions.jsonl").read_text())
    assert set(record["rollout/finish_reason"]) == {reason}
    assert logged["completions/clipped_ratio"] == (reason == "length")


def test_over_several_turns_the_sampler_agrees_with_the_trainer(conversed):
    logged, _ = conversed(
        "hint", num_generations=24, global_batch_size=24, max_completion_length=100
    )
    assert logged["completions/max_length"] > 100 and logged["sampler_gap"] < 1e-4


def test_a_reply_that_does_not_fit_makes_that_turn_the_last(conversed):
    logged, completion = conversed("verbose", lambda _: conversed.ids("a<|end|>"))
    assert completion.ids == conversed.ids("a<|end|>")
    assert (logged["reward"], logged["completions/clipped_ratio"]) == (7, 1)


def test_a_reply_that_cannot_be_written_is_a_failure(conversed):
    with pytest.raises(UserError, match=r"reply cannot be used \(unknown role"):
        conversed("broken", lambda _: conversed.ids("a<|end|>"))


def test_each_turn_reuses_the_cache_and_a_group_shares_its_prompt(conversed, monkeypatch):
    found, sample_async = {}, LocalSampler.sample_async

    async def sample(sampler, request, version, session):
        result = await sample_async(sampler, replace(request, max_new_tokens=9), version, session)
        found[tuple(request.prompt), request.seed] = result
        return replace(result, finish="stop")

    monkeypatch.setattr(LocalSampler, "sample_async", sample)
    conversed("hint", num_generations=4, global_batch_size=4)
    first = min(len(prompt) for prompt, _ in found)
    cached = [(len(prompt), each.cached_tokens) for (prompt, _), each in found.items()]
    assert sorted(count for length, count in cached if length == first) == [0, *[first - 1] * 3]
    later = [length - count for length, count in cached if length > first]
    assert len(later) == 8 and max(later) <= len(" Wait,")


def test_a_stop_token_that_the_template_rewrites_is_trained_as_a_branch(stage_keys, tmp_path):
    """As in gpt-oss and OLMo, only the last turn ends with the token that the model stops with."""
    end = "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("<|end|>", end))
    keys = {"model_name_or_path": tiny.save_model(tmp_path / "model", None, tokenizer)}
    job = prepare_job(load_train_config(stage_keys["grpo"], keys, {"max_completion_length": 9}))
    turns, asked = Turns(job.config, job.template, 99), [{"role": "user", "content": "q"}]
    trajectory = Trajectory(Example([Group(job.template.prompt_ids(asked), [])], asked))
    sampled = tokenizer.encode("a</s>", add_special_tokens=False)
    turns.add_sample(trajectory, Sample(sampled, [-1.0, -2.0], finish="stop"))
    assert turns.add_reply(trajectory, [{"role": "user", "content": "r"}])

    served = tokenizer.apply_chat_template(
        trajectory.messages, add_generation_prompt=True, tokenize=False
    )
    assert trajectory.sequence == tokenizer.encode(served, add_special_tokens=False)
    (branch,) = trajectory.other_branches
    assert (branch.ids, branch.weights, branch.log_probs) == (sampled, [0, 1], [-2.0])
    assert (trajectory.sampled_ids, trajectory.log_probs) == (sampled, [-1.0])
