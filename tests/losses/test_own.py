"""A loss of one's own, in sft and grpo."""

from types import SimpleNamespace

import pytest
import torch

from raytune_llm.config.grpo import GrpoSettings
from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import UserError
from raytune_llm.losses.grpo import GrpoLoss
from raytune_llm.losses.own import OwnLoss
from raytune_llm.models.batch import make_batch
from raytune_llm.user_code import UserFunction
from tests.support import tiny
from tests.support.online import Scripted, own_code, scorer, with_services
from tests.support.runs import assert_same, curve, weights_of


def test_cross_entropy_written_out_is_sfts_own_and_may_add_metrics(train, tmp_path):
    source = "def Loss(t):\n    return -t.log_probs, {'length': t.lengths, 'nll': -t.log_probs}"
    own = train("sft", "own", loss_type=f"{own_code(tmp_path, source)}:Loss")
    assert_same(own, train("sft"))
    assert curve(own, "nll") == pytest.approx(curve(own, "loss"))


def test_a_loss_for_each_completion_is_averaged_over_the_step_however_it_is_split(train):
    rows = tiny.sft_rows(11)[:5]
    keys = {"loss_type": lambda t: t.sums(-t.log_probs), "disable_shuffling": True}
    whole, split = train("sft", "whole", **keys), train("sft", max_tokens_per_pass=1, **keys)
    assert curve(split) == pytest.approx(curve(whole), rel=1e-5)
    torch.testing.assert_close(weights_of(split), weights_of(whole), atol=1e-4, rtol=0)
    tokens = sum(len(tiny.make_tokenizer().encode(row["output"] + "<|end|>")) for row in rows)
    token_mean = curve(train("sft", "plain", disable_shuffling=True, max_steps=1))[0]
    assert curve(whole)[0] == pytest.approx(token_mean * tokens / len(rows))


@pytest.mark.parametrize(("name", "is_per_token"), [("dapo", True), ("grpo", False)])
def test_the_clipped_surrogate_written_out_is_grpos_own(train, name, is_per_token):
    def clipped(t):
        assert t.reference_log_probs.shape == t.sampler_log_probs.shape
        ratio = (t.log_probs - t.old_log_probs).exp()
        losses = -torch.min(ratio * t.advantages, ratio.clamp(0.8, 1.2) * t.advantages)
        return losses if is_per_token else t.means(losses)

    services = with_services(policy=Scripted(), reward=scorer(len))
    keys = {"adjust": services, "num_iterations": 2, "max_steps": 2}
    own = train("grpo", "own", loss_type=clipped, max_tokens_per_pass=40, **keys)
    built_in = train("grpo", loss_type=name, **keys)
    for key in ("loss", "kl", "grad_norm"):
        assert curve(own, key) == pytest.approx(curve(built_in, key), rel=1e-3, abs=1e-6)


def test_an_episodes_branches_are_one_completion():
    def branch(length, number, share):
        columns = {"advantages": [1.0] * length}
        return Completion([5] * length, [1.0] * length, columns, branch=number, share=share)

    group = Group([5], [branch(1, 0, 0.25), branch(3, 1, 0.75), branch(2, 0, 1.0)])
    function = UserFunction.of(lambda t: t.sums(t.log_probs) ** 2, "loss_type")
    loss = GrpoLoss(GrpoSettings(loss_type=str(function)), 9, own=OwnLoss.tried(function, {}))
    outputs = SimpleNamespace(log_probs=-torch.arange(1.0, 7.0))
    found = loss(outputs, make_batch([group], torch.device("cpu"))).loss
    assert (found.value.item(), found.over) == (10**2 + 11**2, "completions")


@pytest.mark.parametrize(
    ("loss", "error"),
    [
        (lambda t: -t.log_probs.mean(), r"one loss for each token or .* not the shape \[\]"),
        (lambda t: (-t.log_probs, {"n": 3}), "one `n` for each token"),
        (lambda t: -t.log_probs.detach(), "has no gradient"),
        (lambda t: -t.log_probs / len(t.log_probs), "depends on the other completions"),
        (lambda t: (t.log_probs - t.log_probs.detach()) * t.lengths.max(), "depends on the other"),
        (lambda t: -t.log_probs * t.advantages, "There is no column `advantages`"),
        ("focal", "`loss_type` cannot be"),
    ],
)
def test_a_mistake_shows_before_the_model_is_looked_for(train, loss, error):
    with pytest.raises(UserError, match=error):
        train("sft", loss_type=loss, model_name_or_path="/no/such/model")
