"""A user's own agent, which calls the model with the `openai` client."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from raytune_llm.errors import UserError
from raytune_llm.training.learner import Learner
from tests.support import tiny
from tests.support.online import Scripted, own_code, read_completions, with_services

AGENTS = """
import asyncio, json, os
from pathlib import Path
import openai

def client_of(endpoint, kind=openai.AsyncOpenAI, key=None):
    return kind(base_url=endpoint.base_url, api_key=key or endpoint.api_key, max_retries=0)

def user(text):
    return {"role": "user", "content": text}

async def with_tools(row, endpoint):
    messages, client = row["messages"], client_of(endpoint)
    while True:
        asked = {"model": endpoint.model, "messages": messages, "tools": row["tools"]}
        async with client.chat.completions.stream(**asked) as stream:
            message = (await stream.get_final_completion()).choices[0].message.model_dump()
        if not message["tool_calls"]:
            return row["bonus"] + len(message["content"] or "")
        (call,) = message["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        call["function"] = {"name": "twice", "arguments": json.dumps(arguments, indent=2)}
        result = {"role": "tool", "tool_call_id": call["id"], "content": str(2 * arguments["n"])}
        messages += [message, result]

async def with_responses(row, endpoint):
    items, client = row["messages"], client_of(endpoint)
    tools = [{"type": "function", "name": "twice"}]
    while True:
        reply = await client.responses.create(model=endpoint.model, input=items, tools=tools)
        if reply.output_text:
            return row["bonus"] + len(reply.output_text)
        (call,) = reply.output
        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "42"}]

async def branching(row, endpoint):
    client, seen = client_of(endpoint), []

    async def ask(messages, **fields):
        fields |= {"temperature": 0, "seed": 1, "presence_penalty": 2, "logprobs": True}
        more = {"return_token_ids": True, "ignore_eos": True, "min_tokens": 300, "bad_words": ["e"]}
        reply = await client.chat.completions.create(
            model=endpoint.model, messages=messages, extra_body=more, **fields
        )
        seen.extend([reply.prompt_token_ids, each.token_ids] for each in reply.choices)
        return [*messages, reply.choices[0].message.model_dump()]

    try:
        cut = {"messages": row["messages"], "extra_body": {"truncate_prompt_tokens": 2}}
        return await client.chat.completions.create(model=endpoint.model, **cut)
    except openai.BadRequestError as error:
        assert error.param == "truncate_prompt_tokens"
    first = await ask(row["messages"], max_tokens=400)
    await asyncio.gather(ask([*first, user("Sure?")], max_tokens=9), ask([*first, user("Why?")]))
    await ask([{"role": "system", "content": "Sum up."}, user("All")], n=2, max_tokens=5)
    with Path(__file__).with_name("seen.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)
    return sum(seen[0][1]) % 7

def endless(row, endpoint):
    chat, replies = client_of(endpoint, openai.OpenAI).chat.completions, []
    try:
        while True:
            replies += chat.create(model=endpoint.model, messages=row["messages"]).choices
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded"
    assert (replies[-1].finish_reason, replies[-1].message.content) == ("length", "")
    return len(replies) - 1

EARLIER = []

def faulty(row, endpoint):
    def ask(at=endpoint, key=None):
        client = client_of(at, openai.OpenAI, key)
        client.chat.completions.create(model=at.model, messages=row["messages"])

    kind = row["kind"]
    if kind != "silent":
        ask()
    if kind == "raises":
        raise ValueError(f"Lost {endpoint.api_key}")
    for earlier in EARLIER:
        try:
            ask(key=earlier.api_key)
        except openai.AuthenticationError:
            continue
        return -1
    EARLIER.append(endpoint)
    return {"text": "1", "none": None, "nan": float("nan")}.get(kind, 1)

def one_argument(row):
    return 1

def half(completions, **_):
    return [0.5] * len(completions)
"""
TOKENIZER = tiny.make_tokenizer(tiny.WITH_TOOLS)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture
def played(train, tmp_path, monkeypatch):
    """Gives the run's folder, and each trained sequence as its ids, weights and log-probs."""
    trained, update = [], Learner.forward_backward

    def recording(learner, groups, loss, skipped=()):
        for group in [*groups, *skipped]:
            for each in group.completions:
                weights = [0] * len(group.prompt) + each.weights
                trained.append(
                    (group.prompt + each.ids, weights, each.columns["sampler_log_probs"])
                )
        update(learner, groups, loss, skipped=skipped)

    monkeypatch.setattr(Learner, "forward_backward", recording)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:0")  # which the agent must not go through
    code, model = own_code(tmp_path, AGENTS), tiny.save_model(tmp_path / "model", None, TOKENIZER)

    def run(agent, policy=None, rows=({},), stage="grpo", **keys):
        given = {
            "model_name_or_path": model,
            "dataset": tiny.write_rows(tmp_path / "r.jsonl", [{"prompt": "21?"} | r for r in rows]),
            "agent": f"{code}:{agent}",
            "reward_model": [],
            "max_completion_length": 60,
            "max_steps": 1,
            "log_completions": True,
            "global_batch_size": 2,
        } | ({"num_generations": 2} if stage == "grpo" else {})
        script = Scripted(lambda request: ids(policy(TOKENIZER.decode(request.prompt))))
        adjust = with_services(**{"policy": script} if policy else {})
        return train(stage, adjust=adjust, **given | keys), trained

    run.code, run.model = code, model
    return run


@pytest.mark.parametrize("agent", ["with_tools", "with_responses"])
def test_calls_that_extend_one_another_train_as_the_sampled_ids(played, agent):
    """The template would write the call with other spaces, and so does the agent."""
    call, answer = '{"name": "twice", "arguments": {"n":21}}<|end|>', "42<|end|>"
    folder, trained = played(
        agent,
        lambda prompt: answer if "tool\n42" in prompt else call,
        [{"tools": [{"name": "twice"}], "bonus": 10}],
        reward_funcs=f"{played.code}:half",
    )
    between = ids("\n<|start|>tool\n42<|end|>\n<|start|>assistant\n")
    expected = [1] * len(ids(call)) + [0] * len(between) + [1] * len(ids(answer))
    assert len(trained) == 2
    for sequence, weights, _ in trained:
        assert sequence[-len(expected) :] == ids(call) + between + ids(answer)
        assert weights[-len(expected) :] == expected and sum(weights) == sum(expected)
    (logged,) = tiny.read_log(folder)
    assert (logged["rewards/agent/mean"], logged["reward"]) == (12, 12.5)


@pytest.mark.parametrize("stage", ["grpo", pytest.param("ppo", marks=pytest.mark.exhaustive)])
def test_each_sampled_token_is_trained_once_with_the_models_own_log_prob(
    played, tmp_path, caplog, stage
):
    keys = {"max_turns": 5, "max_completion_length": 200, "temperature": 0.7}
    keys |= {"ppo_epochs": 1} if stage == "ppo" else {}
    folder, trained = played("branching", None, [{}] * 4, stage, global_batch_size=4, **keys)
    model, found = AutoModelForCausalLM.from_pretrained(played.model, dtype=torch.float32), []
    for sequence, weights, log_probs in trained:
        scored = [at for at, weight in enumerate(weights) if weight]
        own = (model(torch.tensor([sequence])).logits[0] / 0.7).log_softmax(-1)
        assert log_probs == pytest.approx(
            [own[at - 1, sequence[at]].item() for at in scored], abs=1e-4
        )
        found += [sequence[: at + 1] for at in scored]

    episodes = list(map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines()))
    calls = [call for episode in episodes for call in episode]
    assert sorted(found) == sorted(p + c[: at + 1] for p, c in calls for at in range(len(c)))
    firsts = [episode[0][1] for episode in episodes]
    ended = sum(each[-1] == tiny.END for each in firsts)  # only such a reply is gone on from
    assert ended and len(trained) == 5 * 4 - ended and len(set(map(tuple, firsts))) == 4
    (logged,) = tiny.read_log(folder)
    assert logged["sampler_gap"] < 1e-4 and logged["grad_norm"] > 0
    assert caplog.text.count("The agent's `temperature` is not used") == 1


@pytest.mark.parametrize(
    ("keys", "calls"),
    [
        ({"max_turns": 3}, 3),
        pytest.param({"max_completion_length": 6}, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_a_limit_gives_an_empty_reply_and_then_an_error(played, keys, calls):
    (logged,) = tiny.read_log(played("endless", lambda _: "abc<|end|>", **keys)[0])
    assert (logged["reward"], logged["completions/clipped_ratio"]) == (calls, 1)


def test_a_faulty_agent_fails_alone_and_an_earlier_key_is_refused(played):
    causes = {"silent": "made no call", "raises": "Lost ***", "text": "a number, and not '1'"}
    causes |= {"none": "a number, and not None", "nan": "gave nan"}
    kinds = [*causes, *["fine"] * 6]
    rows = [{"prompt": kind, "kind": kind} for kind in kinds]
    keys = {"global_batch_size": 11, "max_concurrent_episodes": 5}
    folder, _ = played("faulty", lambda _: "a<|end|>", rows, "ppo", **keys)
    (record,) = read_completions(folder)
    columns = zip(record["prompt"], record["failure"], record["total_reward"], strict=True)
    for (asked,), failure, reward in columns:
        assert reward == 1 if asked["content"] == "fine" else causes[asked["content"]] in failure
    assert tiny.read_log(folder)[0]["reward_failures"] == 5


def test_a_fault_of_the_sampler_ends_the_run(played):
    with pytest.raises(ZeroDivisionError):
        played("endless", lambda _: 1 / 0)


def test_an_agent_takes_two_arguments_and_plays_alone(played):
    with pytest.raises(UserError, match="must take two arguments"):
        played("one_argument")
    with pytest.raises(UserError, match="plays the whole episode"):
        played("endless", multi_turn_scheduler=f"{played.code}:half")
