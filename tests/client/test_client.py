"""`TrainingClient` without Ray: against `train`, and against plain transformers and PEFT."""

import json
import logging
import math
import os
import signal
from contextlib import ExitStack

import peft
import PIL.Image
import pytest
import torch
import transformers

from raytune_llm import ChatModel, Completion, Group, UserError, WorkersLost
from tests.support import image_runs, tiny
from tests.support.client import LocalClient, assert_same_steps, run_steps
from tests.support.runs import weights_of

ROWS = tiny.sft_rows(15)
IN_ORDER = {"disable_shuffling": True, "lr_scheduler_type": "constant"}


@pytest.fixture
def make(model_folder):
    logging.getLogger("raytune_llm").addHandler(logging.NullHandler())  # leaves messages to caplog
    own = {"model_name_or_path": model_folder, "torch_dtype": "float32", "learning_rate": 1e-2}
    with ExitStack() as stack:
        yield lambda **keys: stack.enter_context(LocalClient(**own | keys))


def flat(log_probs):
    return torch.tensor([value for group in log_probs for each in group for value in each])


def opened(model_folder, adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    return peft.PeftModel.from_pretrained(base, adapter)


@pytest.mark.parametrize(
    ("keys", "calls"), [({"lora_dropout": 0.1}, (5,)), ({"finetuning_type": "full"}, (1, 3, 1))]
)
def test_an_sft_loop_has_the_losses_and_weights_of_train(make, train, tmp_path, keys, calls):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    folder, client = train("sft", dataset=rows, **IN_ORDER, **keys), make(**keys)
    assert_same_steps(run_steps(client, ROWS, range(3), calls=calls), tiny.read_log(folder))
    client.save(tmp_path / "own")
    torch.testing.assert_close(weights_of(tmp_path / "own"), weights_of(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("stage", "loss", "keys"),
    [
        ("dpo", "dpo", {"pref_beta": 0.3, "rpo_alpha": 0.5}),
        ("dpo", "aot", {}),
        ("simpo", "simpo", {}),
        ("kto", "kto", {}),
    ],
)
def test_a_preference_loop_has_the_metrics_of_train(make, train, tmp_path, stage, loss, keys):
    rows = tiny.labelled_rows(15) if stage == "kto" else tiny.pair_rows(15)
    dataset, named = tiny.write_rows(tmp_path / "rows.jsonl", rows), {"pref_loss": loss}
    folder = train(stage, dataset=dataset, **IN_ORDER, **keys, **named if loss != stage else {})
    client = make()
    assert_same_steps(run_steps(client, rows, range(3), loss, **keys), tiny.read_log(folder))
    if loss != "simpo":  # these need the whole step at once
        with pytest.raises(UserError, match="in one call"):
            run_steps(client, rows, [0], loss, calls=(2, 3), **keys)
        assert math.isfinite(client.optim_step()["loss"])


def test_samples_come_from_the_current_weights_and_train_as_they_are(make, model_folder, tmp_path):
    client = make(learning_rate=0.05)
    assert client.workers.session._services.policy is None
    for temperature in (1.0, 0.7, 0.0):
        prompts = ["a lamp", [{"role": "user", "content": "red"}], ROWS[0], [5, 6]]
        groups = client.sample(prompts, n=3, max_new_tokens=6, temperature=temperature)
        model = opened(model_folder, client.save(tmp_path / "own"))
        expected = tiny.own_scored_log_probs(model, groups, temperature or 1).detach()
        sampled = flat([[each.log_probs for each in group.completions] for group in groups])
        torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(flat(client.forward(groups)), expected, atol=1e-4, rtol=0)

        scored = [group.with_token_column("advantages", [1, -1, 0.5]) for group in groups]
        client.forward_backward(scored, "ppo")
        metrics = client.optim_step()
        assert metrics["sampler_gap"] < 1e-4 and metrics["grad_norm"] > 0
    first = groups[0].completions[0]
    assert first.text == tiny.make_tokenizer().decode(first.ids, skip_special_tokens=True)
    assert groups[2].prompt == client.encode(ROWS[0])[0].prompt
    base = tiny.own_scored_log_probs(tiny.make_model(), groups).detach()
    assert (base - expected).abs().max() > 0.01
    torch.testing.assert_close(
        flat(client.forward(groups, reference=True)), base, atol=1e-4, rtol=0
    )


def test_the_sampler_has_the_stop_token_that_the_adapter_trains(make, tmp_path):
    client = make(model_name_or_path=tiny.save_base(tmp_path / "base"), learning_rate=0.02)
    for _ in range(30):
        client.forward_backward(client.encode({"instruction": "q", "output": "a"}))
        client.optim_step()
    ((completion,),) = (group.completions for group in client.sample("q", temperature=0))
    assert (completion.text, completion.is_truncated) == ("a", False)


def policy_gradient(tokens):
    return -(tokens.log_probs - tokens.old_log_probs).exp() * tokens.advantages


@pytest.mark.parametrize("loss", ["ppo", "importance_sampling", policy_gradient])
def test_a_policy_loss_is_its_formula_over_all_calls(make, loss):
    client, groups = make(max_tokens_per_pass=20), tiny.random_groups(0)
    torch.manual_seed(0)
    olds = [
        [torch.tensor(c) + 0.4 * torch.randn(len(c)) for c in g] for g in client.forward(groups)
    ]
    advantages = [torch.randn(len(group.completions)) for group in groups]
    for group, old, own in zip(groups, olds, advantages, strict=True):
        group = group.with_token_column("old_log_probs", old)
        client.forward_backward([group.with_token_column("advantages", own)], loss)

    pairs = [
        p for old, own in zip(olds, advantages, strict=True) for p in zip(old, own, strict=True)
    ]
    gain = torch.cat([advantage.expand(len(old)) for old, advantage in pairs])
    now = tiny.own_scored_log_probs(tiny.make_model(), groups)
    ratio = (now - torch.cat([old for old, _ in pairs])).exp()
    plain, clipped = ratio * gain, torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
    assert abs(plain.mean() - clipped.mean()) > 0.01
    expected = -(clipped if loss == "ppo" else plain).mean().item()
    assert client.optim_step()["loss"] == pytest.approx(expected, abs=1e-5)


def test_an_own_loss_has_the_log_probs_of_forward_on_groups_built_by_hand(make):
    def gap(tokens):
        return (tokens.log_probs - tokens.old_log_probs).abs()

    client, groups = make(temperature=0.7, lora_dropout=0.5), tiny.random_groups(0)
    run_steps(client, ROWS, [0])
    pairs = zip(groups, client.forward(groups), strict=True)
    client.forward_backward([g.with_token_column("old_log_probs", old) for g, old in pairs], gap)
    assert client.optim_step()["loss"] < 1e-5


def test_a_rebuilt_completion_is_not_scored_at_a_temperature_that_nothing_was_sampled_at(make):
    client = make()
    (group,) = client.sample("a lamp", max_new_tokens=4, temperature=0.5)
    (sampled,) = group.completions
    columns = {"advantages": 1, "old_log_probs": sampled.log_probs}
    rebuilt = Group(group.prompt, [Completion(sampled.ids, sampled.weights, columns)])
    with pytest.raises(UserError, match=r"only sampled at 0\.5"):
        client.forward_backward([rebuilt], "ppo")


def test_beta_adds_the_kl_to_the_first_weights(make):
    client = make()
    run_steps(client, ROWS, range(2))
    groups = [
        g.with_token_column("advantages", [0, 0]) for g in client.sample(["a"], 2, max_new_tokens=5)
    ]
    gap = tiny.own_scored_log_probs(tiny.make_model(), groups) - flat(client.forward(groups))
    client.forward_backward(groups, "dapo", beta=0.5)
    expected = 0.5 * (gap.exp() - gap - 1).mean().item()
    assert expected > 1e-4 and client.optim_step()["loss"] == pytest.approx(expected, rel=1e-3)


ONE = Completion.trained([7, 8])


def scored(**columns):
    return [Group([5], [ONE.with_columns(**columns)])]


def test_a_mistake_is_named_and_leaves_the_gradient_as_it_was(make):
    client, groups = make(cutoff_len=128), tiny.random_groups(0)
    client.forward_backward(groups)
    mistakes = {
        "has the id 99999": ([Group([5], [Completion.trained([99999])])],),
        "has the id -100": ([Group([-100], [ONE])],),
        "list of token ids": ([Group("text", [ONE])],),
        "prompt has no tokens": ([Group([], [ONE])],),
        "as many `weights`": ([Group([5], [Completion([7, 8], [1.0])])],),
        "has no completion": (client.encode({"prompt": "a"}),),
        "raise `cutoff_len`": ([Group([5] * 127, [ONE])],),
        "flat list of Group": ([groups],),
        "at least one group": ([],),
        "There is no loss 'pop'": (groups, "pop"),
        "lacks the column `advantages`": (groups, "ppo"),
        "lacks the column `old_log_probs`": (scored(advantages=1), "ppo"),
        r"shape \[3\].* its 2 tokens": (scored(advantages=[1, 2, 3]), "ppo"),
        "finite numbers": (scored(advantages=math.nan), "ppo"),
        "needs two completions": (groups, "dpo"),
        "`desirable`": (scored(), "kto"),
        "no column `advantages`": (scored(old_log_probs=0), policy_gradient),
        "in every group or in none": ([*scored(), scored()[0].with_columns(a=1)], policy_gradient),
        "for each token or for each completion": (groups, lambda t: t.log_probs.mean()),
        "different denominators": (groups, lambda t: t.means(t.log_probs)),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(UserError, match=message):
            client.forward_backward(*arguments)
    for message, call in {
        "no setting `epsilon`": lambda: client.forward_backward(groups, epsilon=0.1),
        "`epsilon` cannot be": lambda: client.forward_backward(groups, "ppo", epsilon=-1),
        "`learning_rate` cannot be": lambda: client.optim_step(math.nan),
        "`n` cannot be 0": lambda: client.sample(["a"], n=0),
        "Prompt 1: .* no room": lambda: client.sample(["a", [5] * 128]),
        r"cannot be used \(empty answer|no answer": lambda: client.encode({"prompt": "a"}, "sft"),
    }.items():
        with pytest.raises(UserError, match=message):
            call()
    (other := make()).forward_backward(groups)
    assert client.optim_step() == other.optim_step()
    with pytest.raises(UserError, match="no gradient to apply"):
        client.optim_step()


SHORT_AND_LONG = [Group([5] * 30, [ONE]), Group([6], [Completion.trained([7] * 12)])]


def fails_on_long_completions(tokens):
    assert tokens.lengths.max() < 9, "too long for me"
    return -tokens.log_probs


def test_a_loss_that_raises_midway_discards_the_step_and_nothing_else(make):
    client, other = make(max_tokens_per_pass=20), make()
    for each in (client, other):
        run_steps(each, ROWS, [0])
    client.forward_backward(tiny.random_groups(1))
    with pytest.raises(UserError, match=r"(?s)too long for me.*is discarded"):
        client.forward_backward(SHORT_AND_LONG, fails_on_long_completions)
    assert_same_steps(run_steps(client, ROWS, [1, 2]), run_steps(other, ROWS, [1, 2]))


def test_load_restores_the_weights_the_optimiser_and_the_seeds(make, tmp_path, export):
    client, folder = make(lora_dropout=0.1), tmp_path / "own"
    client.load(client.save(folder))
    assert client.step == 0
    run_steps(client, ROWS, [0])
    client.sample(["a"], max_new_tokens=4)
    client.save(folder)
    expected, sampled = run_steps(client, ROWS, [1, 2]), client.sample(["a"], max_new_tokens=4)
    (folder / "notes.txt").write_text("mine")

    (other := make(lora_dropout=0.1)).load(folder)
    assert_same_steps(run_steps(other, ROWS, [1, 2]), expected, 1e-6)
    assert (
        other.sample(["a"], max_new_tokens=4)[0].completions[0].ids == sampled[0].completions[0].ids
    )
    other.save(folder)
    assert [record["current_steps"] for record in tiny.read_log(folder)] == [1, 2, 3]
    assert json.loads((folder / "all_results.json").read_text())["steps"] == 3
    assert (folder / "notes.txt").read_text() == "mine"
    merged = transformers.AutoModelForCausalLM.from_pretrained(export(folder)[0])
    groups = tiny.random_groups(0)
    torch.testing.assert_close(
        tiny.own_scored_log_probs(merged, groups), flat(client.forward(groups)), atol=1e-4, rtol=0
    )
    assert make(lora_dropout=0.1, resume_from_checkpoint=folder / "checkpoint-1").step == 1


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"finetuning_type": "full", "use_muon": True},
        {"finetuning_type": "adalora", "max_steps": 5},
        {"finetuning_type": "full", "lisa_activated_layers": 1, "lisa_step_interval": 1},
    ],
)
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_load_leaves_nothing_of_the_steps_before_it(make, tmp_path, keys, weights_only):
    used, new = make(**keys), make(**keys)
    run_steps(used, ROWS, [0])
    folder = used.save(tmp_path / "own")
    run_steps(used, ROWS, [1, 2])
    for client in (used, new):
        client.load(folder, weights_only=weights_only)
    assert_same_steps(run_steps(used, ROWS, range(3)), run_steps(new, ROWS, range(3)))


def test_a_save_behind_a_uri_loads_and_chats(make, bucket):
    client, other = make(save_total_limit=1), make()
    for step in range(2):
        run_steps(client, ROWS, [step])
        client.save(str(bucket))
    assert [name for name in bucket.names() if "checkpoint" in name] == ["checkpoint-2"]
    other.load(str(bucket))
    (group,) = other.sample("a lamp", max_new_tokens=8, temperature=0)
    model = ChatModel(model_name_or_path=str(bucket), torch_dtype="float32")
    (response,) = model.chat("a lamp", max_new_tokens=8, temperature=0)
    assert response.response_text == group.completions[0].text


def test_rows_with_images_train_and_sample(make, vision_family, tmp_path):
    base, (_, rows) = vision_family("qwen3_vl"), image_runs.write_image_rows(tmp_path / "rows")
    client, pictures = make(model_name_or_path=base), [PIL.Image.open(rows[0]["images"][0])]
    given = [rows[0] | {"images": pictures}, *rows[1:]]
    client.forward_backward([group for row in given for group in client.encode(row)])
    expected = image_runs.own_loss(image_runs.plain_model(base), base, rows)
    assert client.optim_step()["loss"] == pytest.approx(float(expected), abs=1e-4)
    groups = client.sample(given[:1], n=2, max_new_tokens=4)
    client.forward_backward([groups[0].with_token_column("advantages", [1, -1])], "grpo")
    assert client.optim_step()["sampler_gap"] < 1e-4


def test_ref_model_is_the_reference(make, tmp_path):
    reference, groups = tiny.nudged(), tiny.random_groups(0)
    client = make(ref_model=tiny.save_model(tmp_path / "reference", reference))
    expected = tiny.own_scored_log_probs(reference, groups).detach()
    found = flat(client.forward(groups, reference=True))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_save_and_load_refuse_what_is_not_theirs(make, train, tmp_path):
    client, run = make(), train("sft", save_steps=3)
    before = weights_of(run)
    client.load(run)
    assert client.step == 3
    with pytest.raises(UserError, match="holds another run"):
        client.save(run)
    torch.testing.assert_close(weights_of(run), before)
    (mine := tmp_path / "mine").mkdir()
    (mine / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="not one that raytune-llm wrote"):
        client.save(mine, overwrite=True)
    with pytest.raises(UserError, match="holds no checkpoint"):
        client.load(mine)
    with pytest.raises(UserError, match="does not hold the weights"):
        make(lora_rank=3).load(run)
    with pytest.raises(UserError, match="trained on other weights"):
        make(model_name_or_path=tiny.save_model(tmp_path / "other", tiny.nudged())).load(run)
    client.save(run, overwrite=True)
    assert "TrainingClient" in (run / "README.md").read_text()


def test_after_a_loss_of_workers_the_client_says_where_it_is_and_goes_on(make, tmp_path):
    client, expected = make(), run_steps(make(), ROWS, range(3))
    run_steps(client, ROWS, [0])
    client.workers.is_doomed = True
    with pytest.raises(WorkersLost, match="from step 1 to step 0: the weights that it began with"):
        run_steps(client, ROWS, [1])
    run_steps(client, ROWS, [0])
    client.save(tmp_path / "own")
    run_steps(client, ROWS, [1])
    client.workers.is_doomed = True
    with pytest.raises(WorkersLost, match=r"from step 2 to step 1: .*own/checkpoint-1"):
        client.sample(["a"])
    with pytest.raises(UserError, match="no gradient"):
        client.optim_step()
    assert_same_steps(run_steps(client, ROWS, range(client.step, 3)), expected[1:])
    client.close()
    with pytest.raises(UserError, match="is closed"):
        client.optim_step()


def test_ctrl_c_lets_the_call_finish(make, monkeypatch):
    client = make()
    client.forward_backward(tiny.random_groups(0))
    step = client.workers.session.optim_step

    def interrupted(rate):
        os.kill(os.getpid(), signal.SIGINT)
        return step(rate)

    monkeypatch.setattr(client.workers.session, "optim_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.optim_step()
    assert client.step == 1


def test_keys_of_any_stage_are_taken_and_those_without_meaning_get_a_word(make, caplog):
    client = make(
        dataset="none.jsonl", warmup_steps=3, num_generations=4, pref_beta=0.3, stage="dpo"
    )
    assert [each.split("`")[1] for each in caplog.messages if "no effect" in each] == [
        *("dataset", "warmup_steps", "num_generations")
    ]
    rows = tiny.pair_rows(10)
    found = run_steps(client, rows, range(2), "dpo")
    assert_same_steps(found, run_steps(make(), rows, range(2), "dpo", pref_beta=0.3))
    own = make(pref_loss=lambda pairs: -torch.nn.functional.logsigmoid(pairs.margin))
    assert_same_steps(found, run_steps(own, rows, range(2), "dpo", pref_beta=0.3))
    with pytest.raises(UserError, match="not a preference pair"):
        client.encode(ROWS[0])
    with pytest.raises(UserError, match="lora_rank"):
        make(lora_rnak=4)
