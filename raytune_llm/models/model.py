"""What the loop trains: a batch in, the outputs that an objective needs out."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from raytune_llm.errors import UserError
from raytune_llm.models.batch import Batch
from raytune_llm.models.head import OutputHead
from raytune_llm.models.loading import Network, unwrap
from raytune_llm.models.trunk import Trunk

Weights = Mapping[str, Tensor]


class Outputs(NamedTuple):
    """All in fp32. A model fills in the ones that it has."""

    log_probs: Tensor | None = None  # [scored]
    values: Tensor | None = None  # [scored] the value of the state before each token
    scores: Tensor | None = None  # [completions]


class Model(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.eval()
        self.uses_dropout = False

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.uses_dropout)
        self.training = mode
        for layer in self.modules():
            # Recomputation happens only in a layer that is in training mode. Its parts need not be.
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                layer.training = mode
                if not self.uses_dropout and isinstance(getattr(layer, "dropout", None), float):
                    setattr(layer, "dropout", 0.0)  # noqa: B010
        return self

    def recompute_activations(self) -> None:
        model = unwrap(self.network)
        # The method has another name before transformers 5.27.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


def of_network(weights: Weights) -> dict[str, Tensor]:
    """A Model's weights as its network names them, without those of heads that only train."""
    prefix = "network."
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


class LanguageModel(Model):
    def __init__(self, network: Network, *, temperature: float = 1.0, values: bool = False) -> None:
        super().__init__(network)
        self.head = OutputHead(unwrap(network), temperature)
        self.trunk = Trunk(unwrap(network))
        self.value_head = nn.Linear(self.head.weight.shape[1], 1) if values else None
        if self.value_head:
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, batch: Batch) -> Outputs:
        hidden = self.trunk(batch).index_select(0, batch.sources)
        log_probs = self.head(hidden, batch.targets)
        values = self.value_head(hidden)[:, 0].float() if self.value_head else None
        return Outputs(log_probs, values)


class RewardModel(Model):
    """It scores each completion at its last token, found by position and never by id."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        if not hasattr(unwrap(network), "score"):
            kind = network.config.model_type
            raise UserError(f"A {kind} model cannot be trained as a reward model. Use a decoder.")
        self.trunk = Trunk(unwrap(network))

    def forward(self, batch: Batch) -> Outputs:
        hidden = self.trunk(batch).index_select(0, batch.ends)
        return Outputs(scores=unwrap(self.network).score(hidden)[:, 0].float())
