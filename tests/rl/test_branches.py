"""Episodes that have prompts of their own, or are several sequences."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from raytune_llm.data.groups import Example, Group
from raytune_llm.errors import UserError
from raytune_llm.losses.grpo import GRPO_LOSSES
from raytune_llm.rewards.trajectory import Prompt, Trajectory, as_group
from raytune_llm.rl.rollouts import Rollouts
from tests.support import tiny
from tests.support.online import read_completions
from tests.support.runs import weights_of


def in_two(whole):
    """The same tokens after the same contexts, as two branches."""
    if len(whole.ids) < 4 or whole.ids[0] % 3 == 0:
        return whole

    def part(start, stop):
        ids, log_probs = whole.ids[start:stop], whole.log_probs[start:stop]
        prompt = whole.prompt._replace(ids=whole.prompt.ids + whole.ids[:start])
        tokens = {"ids": ids, "weights": [1.0] * len(ids), "log_probs": log_probs}
        return replace(whole, own_prompt=prompt, reference=None, **tokens)

    return replace(part(3, None), other_branches=[part(0, 3)])


@pytest.fixture
def changed(train, monkeypatch):
    """Trains with each trajectory changed."""
    collect = Rollouts.collect

    def run(change, stage, **keys):
        with monkeypatch.context() as patch:
            patch.setattr(
                Rollouts, "collect", lambda *a: [list(map(change, each)) for each in collect(*a)]
            )
            return train(stage, "changed", **keys)

    return run


def logs_of(folder):
    apart = ("time", "second", "tokens", "turns", "branches", "memory")
    records = tiny.read_log(folder)
    return [{k: v for k, v in r.items() if not any(word in k for word in apart)} for r in records]


def exhaustive(**keys):
    return pytest.param(keys, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_type": "grpo", "max_tokens_per_pass": 16, "kl_in_reward": True},
        {"importance_sampling_level": "sequence", "max_tokens_per_pass": 16},
        exhaustive(off_policy_sequence_mask_delta=0.001, max_tokens_per_pass=16),
        exhaustive(overlong_filter=True),
        # FIPO's future is that of a token's own branch.
        *(exhaustive(loss_type=name) for name in GRPO_LOSSES if name != "fipo"),
    ],
    ids=str,
)
def test_branches_train_as_the_one_sequence_that_has_their_tokens(train, changed, keys):
    keys = keys | {"max_steps": 2, "num_iterations": 2, "log_completions": True}
    expected, found = train("grpo", **keys), changed(in_two, "grpo", **keys)
    assert 1 < tiny.read_log(found)[0]["completions/mean_branches"] < 2
    for ours, theirs in zip(logs_of(found), logs_of(expected), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4) and ours["grad_norm"] > 0
    torch.testing.assert_close(weights_of(found), weights_of(expected), atol=1e-4, rtol=0)
    assert {len(each or []) for each in read_completions(found)[0]["other_branches"]} == {0, 1}


def test_in_ppo_every_branch_returns_the_episodes_score(train, changed):
    keys = {"max_steps": 2, "kl_coef": 0.0, "gamma": 1.0, "lam": 1.0, "ppo_score_norm": True}
    expected, found = train("ppo", **keys), changed(in_two, "ppo", **keys)
    assert tiny.read_log(found)[0]["completions/mean_branches"] > 1
    for ours, theirs in zip(logs_of(found), logs_of(expected), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_groups_prompt_is_what_its_prompts_start_with():
    row = Example([Group([1, 2, 3], [])])
    own = Trajectory(row, [8], [1.0], own_prompt=Prompt([1, 2, 4, 5], [], []))
    group = as_group([Trajectory(row, [6, 7], [1.0, 1.0]), own])
    assert group.prompt == [1, 2]
    assert [(each.ids, each.weights) for each in group.completions] == [
        ([3, 6, 7], [0, 1, 1]),
        ([4, 5, 8], [0, 0, 1]),
    ]


@pytest.mark.parametrize("keys", [{}, {"neftune_noise_alpha": 1e-9}], ids=str)
def test_prompts_need_have_nothing_in_common(changed, model_folder, keys):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)

    def from_own_prompt(each):
        prompt = each.prompt._replace(ids=[70 + each.ids[0] % 20, 71, 72])
        logits = model(torch.tensor([prompt.ids + each.ids])).logits[0, 2:-1]
        log_probs = logits.log_softmax(-1)[range(len(each.ids)), each.ids].tolist()
        return replace(each, own_prompt=prompt, log_probs=log_probs, reference=None)

    (logged,) = tiny.read_log(changed(from_own_prompt, "grpo", max_steps=1, temperature=1, **keys))
    assert logged["sampler_gap"] < 1e-4 and logged["grad_norm"] > 0


def test_a_teacher_prompt_cannot_stand_for_an_episodes_own(changed, tmp_path):
    def longer(each):
        return replace(each, own_prompt=each.prompt._replace(ids=[*each.prompt.ids, 70]))

    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "teacher_prompt": "b"}] * 4)
    with pytest.raises(UserError, match="has given the model another"):
        changed(longer, "gkd", dataset=rows, lmbda=1, max_steps=1)
