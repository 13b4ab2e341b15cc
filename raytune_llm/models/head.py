"""The output layer: log-probs of given tokens, a chunk at a time, so full logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raytune_llm.errors import UserError
from raytune_llm.models.passes import logit_rows
from raytune_llm.models.sharding import gathered, gathered_in_turn, shape_of
from raytune_llm.models.trunk import tolerance
from raytune_llm.models.vocabulary import is_partly_trained


class OutputHead(nn.Module):
    """It shares the weights of the model's own head.

    Being one module with one call, it makes ZeRO-3 gather them once, however many chunks each
    worker has.
    """

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if isinstance(layer, BaseTunerLayer):
            raise UserError(
                "An adapter on the output layer must be merged. Run `raytune-llm export`."
            )
        self.new_rows, self._new_ids = None, []
        if is_partly_trained(layer):
            self.new_rows = layer.token_adapter.trainable_tokens_delta["default"]
            self._new_ids = layer.token_adapter.token_indices["default"]
            layer = layer.original_module
        self.weight = layer.weight
        self.bias = getattr(layer, "bias", None)
        self._temperature = temperature
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = self._find_scale(model)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[scored, hidden] and [scored], to fp32 log-probs [scored]."""
        rows = logit_rows(len(self.weight), hidden.is_cuda)
        chunks = list(zip(hidden.split(rows), targets.split(rows), strict=True))
        if not torch.is_grad_enabled():
            return torch.cat([self._log_probs(*chunk) for chunk in chunks])
        if any(weight.requires_grad for weight in self.parameters()):
            return torch.cat([checkpoint(self._log_probs, *c, use_reentrant=False) for c in chunks])
        return torch.cat([self._log_probs_and_slope(*chunk) for chunk in chunks])

    def _log_probs_and_slope(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """With a frozen head, the backward pass needs no logits.

        A log-prob depends on one hidden state alone. Its slope there is taken now, while the logits
        are at hand, which saves computing them again.
        """
        fixed = hidden.detach().requires_grad_()
        log_probs = self._log_probs(fixed, targets)
        (slope,) = torch.autograd.grad(log_probs.sum(), fixed)
        return log_probs.detach() + ((hidden - hidden.detach()) * slope).sum(-1)

    def _log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(hidden, self._scale)
        if self._temperature != 1:
            logits = logits / self._temperature
        return -F.cross_entropy(logits, targets, reduction="none")

    def _logits(self, hidden: Tensor, scale: float) -> Tensor:
        logits = hidden @ self.weight.T
        if self.new_rows is not None:
            logits[:, self._new_ids] = hidden @ self.new_rows.T.to(hidden.dtype)
        if self.bias is not None:
            logits = logits + self.bias
        logits = logits.float()
        if scale != 1:
            logits = logits * scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    @torch.no_grad()
    def _find_scale(self, model: Any) -> float:
        """The factor on the logits. Configs disagree on its name and on whether it divides, so the
        candidates are tried against the model's own forward pass."""
        ids = torch.tensor([[3, 4, 5]], device=model.device)
        with gathered_in_turn(model):
            expected = model(input_ids=ids, use_cache=False).logits[0].float()
            hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state[0]

        config = model.config.get_text_config()
        names = ("logit_scale", "logits_scaling", "lm_head_multiplier")
        factors = [factor for name in names if (factor := getattr(config, name, None))]
        if shape_of(self.weight) == (expected.shape[-1], hidden.shape[-1]):
            with gathered(self.parameters()):
                gap, scale = min(
                    (
                        float((self._logits(hidden, scale) - expected).norm() / expected.norm()),
                        scale,
                    )
                    for scale in (1.0, *factors, *(1 / factor for factor in factors))
                )
            if gap <= tolerance(model.dtype):
                return scale
        raise UserError(
            f"{model.config.model_type} models are not supported: their output layer does more "
            "than a linear map, a scale and a soft cap."
        )
