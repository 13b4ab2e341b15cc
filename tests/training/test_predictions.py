"""What `do_predict` writes for a row."""

from raytune_llm.data.groups import Completion, Group
from raytune_llm.losses.preference import PreferenceLoss
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.training.preference import pair_rewards


def test_a_pair_has_no_reward_while_the_model_is_its_reference():
    log_probs = [-4096.0, -(2.0**-14)]  # fp32 holds each of these, but not their sum
    group = Group([1], [Completion.trained([2, 3])] * 2, {"reference": [sum(log_probs)] * 2})
    objective = PreferenceLoss(losses=[("sigmoid", 1.0)], beta=0.1)
    rewards = pair_rewards(objective, [group], [[CompletionOutputs(log_probs, [], None)] * 2])
    assert rewards == {"chosen": 0.0, "rejected": 0.0}
