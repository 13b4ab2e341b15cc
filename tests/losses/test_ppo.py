"""PPO's advantages and losses, by hand."""

import math

import numpy as np
import pytest
import torch

from raytune_llm.config.online import PpoSettings
from raytune_llm.data.groups import Completion, Group
from raytune_llm.losses.ppo import Experience, ppo_columns, ppo_loss
from raytune_llm.models.batch import make_batch
from raytune_llm.models.model import Outputs

CPU = torch.device("cpu")


def experience(values, score, log_ratio=None):
    return Experience(
        np.array(log_ratio or [0.0] * len(values)), np.zeros(len(values)), np.array(values), score
    )


def test_with_gamma_and_lambda_1_a_return_is_the_reward_to_go():
    settings = PpoSettings(gamma=1, lam=1, kl_coef=0.5)
    (columns,) = ppo_columns([experience([0.3, -1.0, 2.0], 4.0, [1.0, 2.0, -1.0])], settings)
    # The token rewards are -0.5, -1 and 4.5.
    assert columns["returns"] == pytest.approx([3.0, 3.5, 4.5])


def test_gae_by_hand_with_advantages_whitened_over_the_whole_step():
    first, second = ppo_columns(
        [experience([1.0, 2.0], 4.0), experience([1.0], 0.0)], PpoSettings(gamma=0.5, lam=0.5)
    )
    # The deltas are [0, 2] and [-1], so the advantages are [0.5, 2] and [-1]: mean 0.5, std 1.5.
    assert first["returns"] + second["returns"] == pytest.approx([1.5, 4.0, 0.0])
    assert first["advantages"] + second["advantages"] == pytest.approx([0.0, 1.0, -1.0])


def test_a_step_of_one_token_has_no_advantage():
    assert ppo_columns([experience([0.0], 3.0)], PpoSettings())[0]["advantages"] == [0.0]


def test_the_clipped_losses_and_their_gradients_by_hand():
    columns = {
        "advantages": [1.0, 1.0, -2.0, -2.0],
        "old_log_probs": [0.0] * 4,
        "old_values": [0.0] * 4,
        "returns": [1.0] * 4,
    }
    batch = make_batch([Group([0], [Completion([0] * 4, [1.0] * 4, columns)])], CPU)
    log_probs = torch.tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    values = torch.tensor([0.1, 0.9, -1.0, 0.0], requires_grad=True)
    terms = ppo_loss(Outputs(log_probs, values), batch, PpoSettings())

    policy, value = -1.2 - 0.5 + 3.0 + 1.6, 0.5 * (0.9**2 + 0.8**2 + 2.0**2 + 1.0**2)
    assert terms.loss.value.item() == pytest.approx(policy + 0.1 * value)
    assert terms.metrics["policy/clipfrac_avg"].value == 2
    assert terms.metrics["val/clipfrac_avg"].value == 1
    terms.loss.value.backward()
    assert log_probs.grad.tolist() == pytest.approx([0.0, -0.5, 3.0, 0.0])
    assert values.grad.tolist() == pytest.approx([-0.09, 0.0, -0.2, -0.1])


def test_whitened_rewards_keep_their_mean():
    settings = PpoSettings(gamma=0, ppo_whiten_rewards=True)
    first, second = ppo_columns([experience([0.0, 0.0], 6.0), experience([0.0], 0.0)], settings)
    # The token rewards 0, 6 and 0 have mean 2 and variance 12.
    expected = [2 - 2 / 12**0.5, 2 + 4 / 12**0.5, 2 - 2 / 12**0.5]
    assert first["returns"] + second["returns"] == pytest.approx(expected)


def test_stale_tokens_are_weighed_by_the_samplers_log_probs_up_to_the_cap():
    columns = dict.fromkeys(("old_log_probs", "old_values", "returns"), (0.0, 0.0))
    columns |= {"advantages": [1.0, 1.0], "sampler_log_probs": [math.log(2), -math.log(5)]}
    batch = make_batch([Group([0], [Completion([0, 0], [1.0, 1.0], columns)])], CPU)
    terms = ppo_loss(Outputs(torch.zeros(2), torch.zeros(2)), batch, PpoSettings(), 3.0)
    assert terms.loss.value.item() == pytest.approx(-0.5 - 3)
