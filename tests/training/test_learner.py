"""The learner's five verbs, with no job, stage or run folder, against plain torch."""

import copy
import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

from raytune_llm.config.model import ForwardSettings
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.data.groups import Completion, Group
from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.errors import UserError
from raytune_llm.losses.terms import Sum, Terms, sft_loss
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import LanguageModel
from raytune_llm.training.learner import Learner
from tests.support import tiny
from tests.support.runs import stored_slot

GROUPS = tiny.random_groups(0)
# Adam's first step hardly depends on the gradient's size. With this epsilon it is linear in it.
SETTINGS = OptimizerSettings(adam_epsilon=1.0, weight_decay=0.0, max_grad_norm=1e6)


def learner_of(network=None, forward=None, dtype="float32", **settings):
    return Learner(
        LanguageModel(network or tiny.make_model(), forward or ForwardSettings()),
        OptimizerFactory(replace(SETTINGS, **settings)),
        hardware=Hardware.detect(dtype, gpu=False),
        micro_batch_tokens=30,
    )


def step(learner, *calls, loss=sft_loss, learning_rate=0.5):
    for groups in calls:
        learner.forward_backward(groups, loss)
    return learner.optim_step(learning_rate)


def assert_same_weights(learner, network, atol=1e-6):
    found = learner.model.network.state_dict()
    torch.testing.assert_close(found, network.state_dict(), atol=atol, rtol=0)


def plain_torch(steps, max_norm=SETTINGS.max_grad_norm):
    """The model after these steps on the token mean of its own log-probs, and the last metrics."""
    network = tiny.make_model()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.5, eps=1.0, weight_decay=0.0)
    for groups in steps:
        optimizer.zero_grad()
        loss = -tiny.own_scored_log_probs(network, groups).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), max_norm)
        optimizer.step()
    return network, {"loss": loss.item(), "grad_norm": norm.item()}


def per_group_loss(outputs, batch):
    return Terms(Sum(sft_loss(outputs, batch).loss.value, "groups"), {})


def two_denominators(outputs, batch):
    return Terms(per_group_loss(outputs, batch).loss, {}, [sft_loss(outputs, batch).loss])


def test_forward_gives_the_models_own_log_probs_without_gradient():
    learner = learner_of()
    found = [
        value for group in learner.forward(GROUPS) for each in group for value in each.log_probs
    ]
    expected = tiny.own_scored_log_probs(tiny.make_model(), GROUPS)
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
    assert all(weight.grad is None for weight in learner.model.parameters())


@pytest.mark.parametrize(
    "calls",
    [
        [GROUPS],
        [GROUPS[:1], GROUPS[1:]],
        [[group] for group in GROUPS],
        [[], GROUPS[:3], [], GROUPS[3:]],
        [[Group([5], [Completion([6], [0.0])])], GROUPS],
    ],
    ids=["one", "two", "four", "some empty", "the first has no scored token"],
)
def test_calls_add_up_to_the_step_of_plain_torch(calls):
    learner = learner_of()
    step(learner, *calls)
    metrics = step(learner, *calls)
    network, expected = plain_torch([GROUPS, GROUPS])
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert_same_weights(learner, network, atol=1e-5)


def test_these_calls_would_expose_a_mean_of_means():
    first, rest, whole = (plain_torch([each])[1] for each in (GROUPS[:1], GROUPS[1:], GROUPS))
    assert abs((first["loss"] + rest["loss"]) / 2 - whole["loss"]) > 1e-2


@pytest.mark.parametrize("share_of_norm", [0.5, 1.5])
def test_the_gradient_is_clipped_after_it_is_divided(share_of_norm):
    """Before the division the norm is several times as large, so 1.5 would clip it too."""
    max_norm = share_of_norm * plain_torch([GROUPS])[1]["grad_norm"]
    learner = learner_of(max_grad_norm=max_norm)
    metrics = step(learner, GROUPS[:1], GROUPS[1:])
    network, expected = plain_torch([GROUPS], max_norm)
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert_same_weights(learner, network)


def test_each_loss_is_divided_by_its_own_count():
    total = -tiny.own_scored_log_probs(tiny.make_model(), GROUPS)
    whole, apart = learner_of(), learner_of()
    expected = step(whole, GROUPS, loss=per_group_loss)
    assert expected["loss"] == pytest.approx(total.sum().item() / len(GROUPS), rel=1e-5)
    assert step(apart, GROUPS[:1], GROUPS[1:], loss=per_group_loss) == pytest.approx(expected)
    both = step(learner_of(), GROUPS, loss=two_denominators)
    assert both["loss"] == pytest.approx(expected["loss"] + total.mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("first", "second", "architecture"),
    [
        (two_denominators, two_denominators, "llama"),
        (sft_loss, per_group_loss, "llama"),
        (sft_loss, sft_loss, "mixtral"),  # its balancing penalty is a mean over all positions
    ],
)
def test_a_second_call_with_another_denominator_is_refused_and_adds_nothing(
    first, second, architecture
):
    forward = ForwardSettings(router_aux_loss_coef=0.1 * (architecture == "mixtral"))
    refused, alone = (learner_of(tiny.make_model(architecture), forward) for _ in range(2))
    refused.forward_backward(GROUPS[:2], first)
    with pytest.raises(UserError, match=r"different denominators.*in one call"):
        refused.forward_backward(GROUPS[2:], second)
    assert refused.optim_step(0.5) == step(alone, GROUPS[:2], loss=first)
    assert_same_weights(refused, alone.model.network, atol=0)


def test_a_forward_between_calls_changes_nothing():
    learner = learner_of()
    learner.forward_backward(GROUPS[:1], sft_loss)
    learner.forward(GROUPS)
    step(learner, GROUPS[1:])
    assert_same_weights(learner, plain_torch([GROUPS])[0])


def test_a_step_with_one_call_that_is_not_finite_is_skipped_whole():
    def infinite(outputs, batch):
        return Terms(Sum(sft_loss(outputs, batch).loss.value + torch.inf, "tokens"), {})

    learner = learner_of()
    learner.forward_backward(GROUPS[:1], infinite)
    assert not torch.tensor(step(learner, GROUPS[1:])["grad_norm"]).isfinite()
    step(learner, GROUPS)
    assert_same_weights(learner, plain_torch([GROUPS])[0])


def test_a_loaded_learner_goes_on_as_the_saved_one_would(tmp_path):
    saved, loaded, later = learner_of(), learner_of(tiny.nudged()), tiny.random_groups(1)
    step(saved, GROUPS)
    saved.save(tmp_path / "new" / "state")
    at_saving = copy.deepcopy(saved.model.network)
    step(saved, later)
    for learner in (loaded, saved):  # a new one, and one that has gone further
        learner.load(tmp_path / "new" / "state")
        assert_same_weights(learner, at_saving, atol=0)
        step(learner, later)
        assert_same_weights(learner, plain_torch([GROUPS, later])[0], atol=1e-5)


def test_a_learner_that_has_taken_no_step_can_be_saved(tmp_path):
    learner_of().save(tmp_path)
    (learner := learner_of(tiny.nudged())).load(tmp_path)
    step(learner, GROUPS)
    assert_same_weights(learner, plain_torch([GROUPS])[0])


def test_verbs_out_of_order_and_wrong_folders_are_named(tmp_path):
    learner = learner_of()
    with pytest.raises(UserError, match="Call `forward_backward` first"):
        learner.optim_step(0.5)
    with pytest.raises(UserError, match="holds no saved training state"):
        learner.load(tmp_path)
    learner_of(tiny.make_model(hidden_size=48)).save(tmp_path)
    with pytest.raises(UserError, match="does not hold the weights that this run trains"):
        learner.load(tmp_path)
    learner.forward_backward(GROUPS, sft_loss)
    with pytest.raises(UserError, match="Call `optim_step` before `load`"):
        learner.load(tmp_path)


@pytest.mark.slow
def test_two_workers_add_up_calls_under_zero_and_save_what_any_layout_loads(tmp_path):
    stages = ["0", "2", "3"]
    env = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.learner_worker", tmp_path, *stages],
            cwd=Path(__file__).parents[2],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    network, expected = plain_torch([GROUPS, GROUPS], max_norm=1.0)
    assert expected["grad_norm"] > 1
    for stage in stages:
        for rank in "01":
            found = json.loads((tmp_path / f"zero{stage}/rank-{rank}.json").read_text())
            assert found == pytest.approx(expected | {"refusals": 2}, rel=1e-4)
        (learner := learner_of(max_grad_norm=1.0)).load(tmp_path / f"zero{stage}")
        assert_same_weights(learner, network, atol=1e-5)
        step(learner, GROUPS)  # which takes the right moments
        assert_same_weights(learner, plain_torch([GROUPS] * 3, max_norm=1.0)[0], atol=1e-5)
        others = set(stages) - {stage}
        for other, slot in product(others, ("weight", "exp_avg", "exp_avg_sq")):
            found = stored_slot(tmp_path / f"zero{stage}-through-{other}", slot)
            written = stored_slot(tmp_path / f"zero{stage}", slot)
            torch.testing.assert_close(found, written, atol=0, rtol=0)


def test_in_float16_a_tiny_first_call_does_not_make_the_later_ones_overflow():
    def loud(outputs, batch):  # as a loss scale makes it
        return Terms(Sum(2000 * sft_loss(outputs, batch).loss.value, "tokens"), {})

    def norms(dtype):
        learner = learner_of(tiny.make_model().to(getattr(torch, dtype)), dtype=dtype)
        calls = (
            [Group([5], [Completion.trained([6])])],
            *[[Group([5], [Completion.trained([7] * 200)])]] * 2,
        )
        return [step(learner, *calls, loss=loud, learning_rate=0.0)["grad_norm"] for _ in range(2)]

    unprepared, prepared = norms("float16")
    assert not math.isfinite(unprepared)
    assert prepared == pytest.approx(norms("float32")[1], rel=0.02)
