"""GRPO's losses and advantages, against TRL or by hand."""

import copy
import math
import random

import datasets
import numpy as np
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from raytune_llm.config.grpo import GrpoSettings
from raytune_llm.config.load import load_train_config
from raytune_llm.config.option import choices_of, options_of
from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import UserError
from raytune_llm.losses import grpo
from raytune_llm.losses.advantages import gdpo_advantages, group_advantages
from raytune_llm.losses.grpo import GrpoLoss
from raytune_llm.losses.terms import count_units
from raytune_llm.models.batch import make_batch
from raytune_llm.models.model import LanguageModel, Outputs
from tests.support import tiny
from tests.support.online import Scripted, column, read_completions, scorer, with_services

CPU = torch.device("cpu")
THEIR_NAMES = {
    "off_policy_sequence_mask_delta": "off_policy_mask_threshold",
    "tau_pos": "sapo_temperature_pos",
}
REWARDS = [
    [1.0, 0.0],
    [0.5, None],
    [0.0, 2.0],
    [3.0, 1.0],
    [3.0, 1.0],
    [None, -1.0],
    *[[0.1, 0.1]] * 3,
]


@pytest.fixture
def oracle(tmp_path):
    def make(kind="GRPO", rewards=(lambda **_: None,), model=None, **keys):
        keys = {THEIR_NAMES.get(key, key): value for key, value in keys.items()}
        keys |= {"use_bias_correction_kl": False} if kind == "GRPO" else {}
        settings = getattr(trl, f"{kind}Config")(
            output_dir=tmp_path / "trl",
            use_cpu=True,
            bf16=False,
            report_to="none",
            gradient_checkpointing=False,
            temperature=0.9,
            max_completion_length=12,
            num_generations=3,
            per_device_train_batch_size=9,
            **keys,
        )
        trainer = getattr(trl, f"{kind}Trainer")(
            model or tiny.make_model(),
            list(rewards),
            settings,
            datasets.Dataset.from_list([{"prompt": "a"}] * 9),
            processing_class=tiny.make_tokenizer(),
        )
        trainer.current_gradient_accumulation_steps = 1
        trainer.model.train()
        return trainer

    return make


def their_loss(trainer, groups, beta, names):
    """`names` gives TRL's name for each of our columns."""
    rows = [(group.prompt, each) for group in groups for each in group.completions]

    def padded(values, side="right"):
        return pad_sequence(list(map(torch.as_tensor, values)), True, padding_side=side)

    def spread(completion, name):
        weights = torch.tensor(completion.weights)
        return weights.masked_scatter(weights > 0, torch.tensor(completion.columns[name]))

    inputs = {
        theirs: padded(spread(each, ours) for _, each in rows) for ours, theirs in names.items()
    }
    inputs |= {
        "prompt_ids": padded((prompt for prompt, _ in rows), "left"),
        "prompt_mask": padded(([1] * len(prompt) for prompt, _ in rows), "left"),
        "completion_ids": padded(each.ids for _, each in rows),
        "completion_mask": padded([1] * len(each.ids) for _, each in rows),
        "tool_mask": padded(each.weights for _, each in rows),
    }
    inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
    if trainer.off_policy_mask_threshold is not None or trainer.loss_type == "vespo":
        inputs["advantages"] = inputs["advantages"].sum(1) / inputs["tool_mask"].sum(1).clamp(min=1)
    trainer.beta = beta
    return trainer._compute_loss(trainer.model, inputs)


NAMES = {
    "advantages": "advantages",
    "old_log_probs": "old_per_token_logps",
    "reference_log_probs": "ref_per_token_logps",
    "sampler_log_probs": "sampling_per_token_logps",
}


def moved_groups():
    """Some tokens are masked, and each column is far enough from the model to be clipped."""
    rng, model, groups = random.Random(0), tiny.make_model(), []
    for group in tiny.random_groups(1, [(7, [9, 3, 5]), (12, [4, 11, 2]), (3, [8, 2, 6])]):
        completions = []
        for each in group.completions:
            own = tiny.own_scored_log_probs(model, [Group(group.prompt, [each])], 0.9).tolist()
            columns = {name: [p + rng.gauss(0, 0.4) for p in own] for name in NAMES}
            completions.append(
                each.with_columns(**columns | {"advantages": [rng.gauss(0, 1)] * len(own)})
            )
        groups.append(Group(group.prompt, completions))
    return groups


def our_loss(outputs, batch, cap=None, **keys):
    terms, counts = (
        GrpoLoss(GrpoSettings(**keys), 12, cap)(outputs, batch),
        count_units(batch.groups),
    )
    return sum(value / counts[over] for value, over in (terms.loss, *terms.more_losses))


@pytest.mark.parametrize(
    "keys",
    [
        *({"loss_type": name} for name in ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "vespo")),
        {"loss_type": "cispo", "epsilon_high": 1.3},
        {"loss_type": "sapo", "tau_pos": 0.7},
        {"loss_type": "dapo", "epsilon": 0.1, "epsilon_high": 0.28, "delta": 1.4},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
        {"loss_type": "luspo", "importance_sampling_level": "sequence"},
        {"loss_type": "grpo", "off_policy_sequence_mask_delta": 0.0},
        *({"loss_type": name, "cap": 1.5} for name in ("grpo", "sapo", "vespo")),
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_the_loss_and_its_gradient_are_trls(oracle, keys):
    groups, network = moved_groups(), tiny.make_model()
    trainer = oracle(**{key: value for key, value in keys.items() if key != "cap"})
    if "cap" in keys:
        trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, "token_truncate"
        trainer.vllm_importance_sampling_clip_max = keys["cap"]
    expected = their_loss(trainer, groups, 0.04, NAMES)
    batch = make_batch(groups, CPU)
    found = our_loss(LanguageModel(network, temperature=0.9)(batch), batch, **keys)

    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(found, network.parameters())]
    gradients.append(torch.autograd.grad(expected, trainer.model.parameters()))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [{}, {"top_entropy_quantile": 0.3}, {"overlong_filter": True}, {"teacher_kl_coef": 0.5}],
    ids=str,
)
def test_a_whole_step_in_small_micro_batches_is_trls(oracle, train, tmp_path, keys):
    policy, reference, teacher = Scripted(), tiny.nudged(0.05), tiny.nudged(0.1)
    own = {"ref_model": tiny.save_model(tmp_path / "ref", reference), "finetuning_type": "full"}
    own |= {"max_steps": 1, "max_tokens_per_pass": 60, "log_completions": True}
    if "teacher_kl_coef" in keys:
        own["teacher_model"] = tiny.save_model(tmp_path / "teacher", teacher)
    folder = train("grpo", adjust=with_services(policy=policy, reward=scorer(len)), **own | keys)

    texts = read_completions(folder)[0]["completion"]
    rewards = torch.tensor([float(len(text)) for text in texts]).view(5, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    groups, student = [], tiny.make_model()
    for (prompt, ids), advantage in zip(policy.asked, advantages.flatten(), strict=True):
        now, frozen, taught = (
            tiny.own_log_probs(m, prompt, ids, 0.9) for m in (student, reference, teacher)
        )
        lead = keys.get("teacher_kl_coef", 0) * (taught - now)
        columns = {
            "advantages": (advantage + lead).tolist(),
            "reference_log_probs": frozen.tolist(),
        }
        is_kept = ids[-1] == tiny.END or "overlong_filter" not in keys
        groups.append(Group(prompt, [Completion(ids, [float(is_kept)] * len(ids), columns)]))
    trainer = oracle(loss_type="grpo", top_entropy_quantile=keys.get("top_entropy_quantile", 1.0))
    expected = their_loss(trainer, groups, 0.04, {name: NAMES[name] for name in columns})
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(expected, trainer.model.parameters()))

    assert 0 < column(folder, "completions/clipped_ratio")[0] < 1
    assert column(folder, "loss") == pytest.approx([expected.item()], abs=1e-5)
    assert column(folder, "grad_norm") == pytest.approx([norm.item()], rel=1e-5)


@pytest.mark.parametrize("way", ["group", "batch", "none", "gdpo", "rloo"])
def test_advantages_are_trls(oracle, way):
    functions = [lambda n=n, **_: [row[n] for row in REWARDS] for n in range(2)]
    keys = {"reward_weights": [1.0, 0.5], "rewards": functions, "beta": 0.0}
    table, sizes = np.array(REWARDS, float), [3, 3, 3]
    rewards = np.nansum(table * [1.0, 0.5], 1)
    if way == "gdpo":
        trainer = oracle(multi_objective_aggregation="normalize_then_sum", **keys)
        found = gdpo_advantages(table, sizes, [1.0, 0.5])
    elif way == "rloo":
        trainer = oracle("RLOO", **keys)
        found = group_advantages(rewards, sizes, GrpoSettings(advantage_estimator="rloo"))
    else:
        trainer = oracle(scale_rewards=way, **keys)
        found = group_advantages(rewards, sizes, GrpoSettings(scale_rewards=way))
    expected = trainer._generate_and_score_completions(copy.deepcopy([{"prompt": "a"}] * 9))[
        "advantages"
    ]
    # In gdpo TRL adds 1e-4 to each deviation, and the paper 1e-8. Its fp32 also rounds 0.1.
    tolerance = 5e-4 if way == "gdpo" else 1e-5
    assert found[:6] == pytest.approx(expected[:6].numpy(), abs=tolerance)
    assert found[6:] == pytest.approx([0, 0, 0], abs=1e-12)


def test_reinforce_plus_plus_divides_by_the_deviation_of_all_advantages():
    settings = GrpoSettings(advantage_estimator="reinforce_plus_plus")
    found = group_advantages(np.array([1.0, 3.0, 10.0, 16.0, 7.0]), [2, 2, 1], settings)
    assert found == pytest.approx(np.array([-1, 1, -3, 3, 0]) / (5**0.5 + 1e-4))


def test_with_rloo_the_kl_is_in_the_reward_and_not_in_the_loss(train, tmp_path):
    policy, reference = Scripted(), tiny.nudged(0.05)
    keys = {"ref_model": tiny.save_model(tmp_path / "ref", reference), "beta": 0.5, "max_steps": 1}
    services = with_services(policy=policy, reward=scorer(lambda _: 1.0))
    folder = train(
        "grpo", adjust=services, advantage_estimator="rloo", log_completions=True, **keys
    )
    model = tiny.make_model()
    kl = [
        (tiny.own_log_probs(model, *row, 0.9) - tiny.own_log_probs(reference, *row, 0.9))
        .sum()
        .item()
        for row in policy.asked[:3]
    ]
    expected = [-0.5 * (own - (sum(kl) - own) / 2) for own in kl]
    assert read_completions(folder)[0]["advantages"][:3] == pytest.approx(expected, abs=1e-4)
    assert column(folder, "loss") == pytest.approx([0], abs=1e-5) and column(folder, "kl")[0] > 0.01


def by_hand(groups, **keys):
    """Each completion is its advantage and its tokens' ratios. Gives the loss and its gradient."""

    def completion(advantage, ratios):
        columns = {"advantages": [advantage] * len(ratios), "old_log_probs": [0.0] * len(ratios)}
        return Completion.trained([0] * len(ratios)).with_columns(**columns)

    batch = make_batch([Group([0], [completion(*each) for each in group]) for group in groups], CPU)
    ratios = [ratio for group in groups for _, each in group for ratio in each]
    log_probs = torch.tensor(ratios).log().requires_grad_()
    loss = our_loss(Outputs(log_probs), batch, **keys)
    return loss.item(), torch.autograd.grad(loss, log_probs)[0].tolist()


def test_sequence_token_has_the_sequences_ratio_and_each_tokens_own_gradient():
    groups = [[(2.0, [1.21, 1.0]), (1.0, [4.0, 1.0])]]  # their ratios are 1.1 and 2
    loss, gradient = by_hand(groups, importance_sampling_level="sequence_token")
    assert loss == pytest.approx((-2.2 - 1.2) / 2)
    assert gradient == pytest.approx([-2.2 / 4, -2.2 / 4, 0, 0])


def test_fipo_weighs_a_token_by_its_completions_future():
    groups = [[(1.0, [1.0, 1.0, 1.1]), (-1.0, [5.0, 0.9])]]
    loss, gradient = by_hand(groups, loss_type="fipo", fipo_decay_rate=1.0)
    # The fourth is unsafe, so it is held at 1. The last would be below 1.
    terms = [-(1.1**0.25), -(1.1**0.5), -1.1 * 1.1, 5.0, 0.9]
    assert loss == pytest.approx(sum(terms) / 5)
    assert gradient == pytest.approx([term / 5 for term in terms])
    keys = {"loss_type": "fipo", "fipo_clip_high_only": False, "delta": 4.5}
    assert by_hand([[(-1.0, [5.0, 0.9])]], fipo_decay_rate=1.0, **keys)[0] == pytest.approx(
        (4.5 * 0.9**0.5 + 0.9 * 0.9) / 2
    )


def test_real_tells_good_completions_from_bad_and_skips_a_group_of_one_kind():
    groups = [[(1.0, [2.0]), (-1.0, [3.0, 3.0]), (0.0, [1.0])], [(0.0, [2.0]), (0.0, [3.0])]]
    loss, gradient = by_hand(groups, loss_type="real")
    assert loss == pytest.approx((math.log(1 + 1 / 4) + math.log(1 + 9 + 1)) / 2)
    assert gradient == pytest.approx([-1 / 5, 9 / 22, 9 / 22, 1 / 11, 0, 0])


def test_a_new_entry_in_the_table_is_offered_checked_and_trained(
    train, stage_keys, monkeypatch, caplog
):
    with pytest.raises(UserError, match="`loss_type` cannot be"):
        load_train_config(stage_keys["grpo"], {"loss_type": "reinforce"})

    def reinforce(t, s):
        return -2 * t.advantages * t.log_probs, {"own_metric": t.advantages.new_ones(1)}

    monkeypatch.setitem(grpo.GRPO_LOSSES, "reinforce", grpo.LossType(reinforce, grpo.token_mean))
    config = load_train_config(stage_keys["grpo"], {"loss_type": "reinforce", "epsilon": 0.1})
    assert "reinforce" in choices_of(options_of(config)["loss_type"])
    assert "`epsilon` has no effect, because `loss_type` is reinforce" in caplog.text

    services = with_services(policy=Scripted(), reward=scorer(len))
    new, dapo = (
        train("grpo", name, services, loss_type=name, max_steps=1) for name in ("reinforce", "dapo")
    )
    # Where the ratio is 1, the clipped surrogate has the gradient of -A log p.
    assert column(new, "grad_norm") == pytest.approx([2 * column(dapo, "grad_norm")[0]], rel=1e-5)
    assert column(dapo, "grad_norm")[0] > 0 and column(new, "own_metric") == [1]


@pytest.mark.parametrize(
    ("loss", "unused"),
    [
        ("dapo", "real_tau tau_pos"),
        ("cispo", "epsilon real_tau tau_pos"),
        ("vespo", "epsilon epsilon_high real_tau tau_pos"),
        ("real", "epsilon epsilon_high scale_rewards tau_pos top_entropy_quantile"),
    ],
)
def test_options_that_a_loss_does_not_read_are_named(stage_keys, caplog, loss, unused):
    keys = {"epsilon": 0.1, "epsilon_high": 2, "tau_pos": 2, "real_tau": 2}
    keys |= {"top_entropy_quantile": 0.5, "scale_rewards": "batch"}
    load_train_config(stage_keys["grpo"], keys | {"loss_type": loss})
    assert [record.args[0] for record in caplog.records] == unused.split()
