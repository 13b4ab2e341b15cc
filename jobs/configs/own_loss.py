"""python jobs/dpo.py jobs/configs/dpo.yaml --pref_loss jobs/configs/own_loss.py:dpo_positive"""

import torch.nn.functional as F
from torch import Tensor

from raytune_llm import Pairs


def dpo_positive(pairs: Pairs) -> Tensor:
    """DPO-Positive (Pal et al., 2024): the chosen response must not become less likely."""
    loss_of_likelihood = F.relu(-pairs.chosen_ratio)
    return -F.logsigmoid(pairs.margin - pairs.beta * 5 * loss_of_likelihood)
