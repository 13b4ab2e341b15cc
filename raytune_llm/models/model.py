"""What the loop trains: a batch in, the outputs that an objective needs out."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, Self

import peft
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from raytune_llm.config.model import ForwardSettings
from raytune_llm.errors import UserError
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.batch import Batch, MicroBatcher
from raytune_llm.models.decoder import DEFAULT_FORWARD, Decoder, Hidden
from raytune_llm.models.head import OutputHead
from raytune_llm.models.sequence_parallel import SequenceParallelGroup

Weights = Mapping[str, Tensor]


class Outputs(NamedTuple):
    """All but `states` in fp32. A model fills in the ones that it has."""

    log_probs: Tensor | None = None  # [scored]
    values: Tensor | None = None  # [scored] the value of the state before each token
    scores: Tensor | None = None  # [completions]
    mean_logits: Tensor | None = None  # [scored] over the vocabulary, without gradient
    entropy: Tensor | None = None  # [scored] only in a pass without gradient
    states: Tensor | None = None  # [scored, hidden] the same; what a teacher's head reads
    divergence: Tensor | None = None  # [scored] from a teacher
    cross_entropy: Tensor | None = None  # [scored] at temperature 1, beside that
    penalty: Tensor | None = None  # the model's own addition to the loss, as a mean over the pass


class Model(nn.Module):
    decoder: Decoder

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.eval()
        self.uses_dropout = self.training = False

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

    def enable_gradient_checkpointing(self) -> None:
        model = unwrap(self.network)
        # The method has another name before transformers 5.27.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    def set_sequence_parallel(self, group: SequenceParallelGroup) -> None:
        for part in (each for each in self.modules() if isinstance(each, Model)):
            if group.size > 1 and not part.decoder.is_packed:
                raise UserError("`sequence_parallel_size` needs a model that takes flat batches.")
            part.decoder.sequence_parallel = group

    @property
    def sequence_parallel(self) -> SequenceParallelGroup:
        return self.decoder.sequence_parallel

    @cached_property
    def micro_batcher(self) -> MicroBatcher:
        """A critic runs the same micro-batches, so the dearer layout counts."""
        trunks = [each.decoder for each in self.modules() if isinstance(each, Model)]

        def rotates_alike(lengths: Iterable[int]) -> bool:
            listed = list(lengths)
            return all(trunk.rope.are_alike(listed) for trunk in trunks)

        return MicroBatcher(not all(trunk.is_packed for trunk in trunks), rotates_alike)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def _penalty(self, hidden: Hidden) -> Tensor | None:
        if not (self.training and isinstance(self.network.base_model, peft.AdaLoraModel)):
            return hidden.balance
        return _lack_of_orthogonality(self.network) + (
            0 if hidden.balance is None else hidden.balance
        )


def _lack_of_orthogonality(network: Network) -> Tensor:
    """AdaLoRA's regulariser, which PEFT adds only to a model's own loss."""
    gaps = []
    for name, weight in network.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            rows = weight.float() if ".lora_A." in name else weight.float().T
            gaps.append((rows @ rows.T - torch.eye(len(rows), device=rows.device)).norm())
    return network.active_peft_config.orth_reg_weight * torch.stack(gaps).mean()


def network_weights(weights: Weights) -> dict[str, Tensor]:
    """A Model's weights as its network names them, without those of heads that only train."""
    prefix = "network."
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


class LanguageModel(Model):
    def __init__(
        self,
        network: Network,
        forward: ForwardSettings = DEFAULT_FORWARD,
        *,
        temperature: float = 1.0,
        values: bool = False,
        entropy: bool = False,
        states: bool = False,
    ) -> None:
        super().__init__(network)
        self.head = OutputHead(unwrap(network), temperature, entropy)
        self.decoder = Decoder(unwrap(network), forward)
        self.critic: Critic | None = None  # in place of the value head
        self._gives_states = states
        self.value_head = nn.Linear(self.head.weight.shape[1], 1) if values else None
        if self.value_head:
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, batch: Batch) -> Outputs:
        batch = self.decoder.laid_out(batch)
        hidden = self.decoder(batch, self.training)
        states = hidden.states.index_select(0, batch.sources)
        values = self.value_head(states)[:, 0].float() if self.value_head else None
        if self.critic:
            values = self.critic(batch).values
        log_probs, summary = self.decoder.sequence_parallel.map_rows(
            self.head, states, batch.targets
        )
        outputs = Outputs(log_probs, values, mean_logits=summary, penalty=self._penalty(hidden))
        if torch.is_grad_enabled():
            return outputs
        if self.head.gives_entropy:
            outputs = outputs._replace(mean_logits=None, entropy=summary)
        return outputs._replace(states=states if self._gives_states else None)


class RewardModel(Model):
    """It scores each completion at its last token, found by position and never by id."""

    def __init__(self, network: Network, forward: ForwardSettings = DEFAULT_FORWARD) -> None:
        super().__init__(network)
        if not hasattr(unwrap(network), "score"):
            kind = network.config.model_type
            raise UserError(f"A {kind} model cannot be trained as a reward model. Use a decoder.")
        self.decoder = Decoder(unwrap(network), forward)

    def forward(self, batch: Batch) -> Outputs:
        batch = self.decoder.laid_out(batch)
        hidden = self.decoder(batch, self.training)
        return Outputs(scores=self._scores(hidden, batch.ends), penalty=self._penalty(hidden))

    def _scores(self, hidden: Hidden, at: Tensor) -> Tensor:
        model = unwrap(self.network)
        scores = model.score(hidden.states.index_select(0, at.to(hidden.states.device)))
        return scores[:, 0].float() + getattr(model, "score_bias", 0.0)


class Critic(RewardModel):
    """A reward model that scores the text before each token."""

    def forward(self, batch: Batch) -> Outputs:
        batch = self.decoder.laid_out(batch)
        return Outputs(values=self._scores(self.decoder(batch, self.training), batch.sources))
