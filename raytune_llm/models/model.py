"""The models that are trained: a micro-batch goes in, and what a loss needs comes out."""

import logging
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
from raytune_llm.models.base import DIRECT, WeightAccess
from raytune_llm.models.batch import Batch
from raytune_llm.models.decoder import DEFAULT_FORWARD, Decoder, Hidden
from raytune_llm.models.head import OutputHead
from raytune_llm.models.micro_batcher import MicroBatcher
from raytune_llm.models.packing import checkpoint_contexts
from raytune_llm.models.parts import is_within
from raytune_llm.models.renaming import PEFT_PREFIX, NameMap
from raytune_llm.models.sequence_parallel import SequenceParallelGroup

log = logging.getLogger(__name__)

Weights = Mapping[str, Tensor]

NETWORK = "network."  # starts the names of a `Model`'s weights that belong to its network


class Outputs(NamedTuple):
    """A model fills in the fields that it has. All but `states` are in fp32."""

    log_probs: Tensor | None = None  # [scored] of the target tokens, at the model's temperature
    values: Tensor | None = None  # [scored] the value of the state before each token
    scores: Tensor | None = None  # [completions] a reward model's
    mean_logits: Tensor | None = None  # [scored] over the vocabulary, without gradient
    entropy: Tensor | None = None  # [scored] only under `no_grad`
    states: Tensor | None = None  # [scored, hidden] a teacher's last hidden states, likewise
    divergence: Tensor | None = None  # [scored] a student's, from its teacher
    cross_entropy: Tensor | None = None  # [scored] a student's, at temperature 1
    penalty: Tensor | None = None  # the model's auxiliary loss, as a mean over the micro-batch


class Model(nn.Module):
    """A network's decoder, and a head on its last hidden states that a subclass supplies."""

    decoder: Decoder

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.eval()
        self.uses_dropout = self.training = False
        if any(getattr(each, "gradient_checkpointing", False) for each in network.modules()):
            self.enable_gradient_checkpointing()  # its config did so, without our options

    def forward(self, batch: Batch) -> Outputs:
        batch = self.decoder.runnable(batch)
        return self._outputs(batch, self.decoder(batch, self.training, self._read(batch)))

    def _read(self, batch: Batch) -> Tensor:
        """The tokens whose hidden states `_outputs` reads."""
        return batch.sources

    def _outputs(self, batch: Batch, hidden: Hidden) -> Outputs:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Unlike torch's, this leaves dropout off unless `uses_dropout` is set."""
        super().train(mode and self.uses_dropout)
        self.training = mode
        for layer in self.modules():
            # Gradient checkpointing needs a layer in training mode, but not the layer's submodules.
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                layer.training = mode
                if not self.uses_dropout and isinstance(getattr(layer, "dropout", None), float):
                    setattr(layer, "dropout", 0.0)  # noqa: B010
        if self.decoder.tower:
            self.decoder.tower.eval_if_frozen()
        return self

    def enable_gradient_checkpointing(self) -> None:
        model = unwrap(self.network)
        if not model.supports_gradient_checkpointing:
            log.warning("%s has no gradient checkpointing.", model.config.model_type)
            return
        # The method has another name before transformers 5.27.
        enable = getattr(model, "activation_checkpointing_enable", None)
        options = {"use_reentrant": False, "context_fn": checkpoint_contexts}
        (enable or model.gradient_checkpointing_enable)(options)
        # Only reentrant checkpointing needs that hook, and some models write to their embeddings.
        model.disable_input_require_grads()

    def fuse(self, access: WeightAccess = DIRECT) -> Self:
        """Fuse the norms, gated MLPs and RoPE of this model and of its critic: see `fusion.py`."""
        for part in (each for each in self.modules() if isinstance(each, Model)):
            with access.usable(part.network):
                part.decoder.fuse(unwrap(part.network), access)
        return self

    def set_sequence_parallel(self, group: SequenceParallelGroup) -> None:
        for part in (each for each in self.modules() if isinstance(each, Model)):
            if group.size > 1 and not part.decoder.is_packed:
                raise UserError("`sequence_parallel_size` needs a model that takes packed batches.")
            if group.size > 1 and part.decoder.has_indexers:
                raise UserError("`sequence_parallel_size` does not work with sparse attention.")
            part.decoder.sequence_parallel = group

    @property
    def sequence_parallel(self) -> SequenceParallelGroup:
        return self.decoder.sequence_parallel

    @property
    def has_tower(self) -> bool:
        return self.decoder.tower is not None

    @cached_property
    def micro_batcher(self) -> MicroBatcher:
        """A critic runs the same micro-batches, so the costlier of the two layouts counts."""
        decoders = [each.decoder for each in self.modules() if isinstance(each, Model)]

        def same_rope(lengths: Iterable[int]) -> bool:
            listed = list(lengths)
            return all(decoder.rope.are_alike(listed) for decoder in decoders)

        return MicroBatcher(
            is_padded=not all(decoder.is_packed for decoder in decoders),
            same_rope=same_rope,
            repeats_prompts=not all(decoder.carries_states for decoder in decoders),
            is_by_row=any(decoder.is_by_row for decoder in decoders),
        )

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def current_names(self, stored: Iterable[str]) -> dict[str, str]:
        """The name that each of a checkpoint's weights has in this model.

        Formats 1 and 2 may have text-only names, and weights of a tower that no gradient reached.
        Those are left out.
        """
        names, trained = {name: name for name in stored}, self.trainable()
        for path, part in self.named_modules():
            if isinstance(part, Model):
                prefix = f"{path}.{NETWORK}".lstrip(".")
                prefix += PEFT_PREFIX if isinstance(part.network, peft.PeftModel) else ""
                renamed = NameMap(unwrap(part.network), prefix)
                names = {
                    old: renamed(name)
                    for old, name in names.items()
                    if name in trained or not is_within(name, renamed.towers)
                }
        return names

    @property
    def has_penalty(self) -> bool:
        """Whether training adds a loss of the model's own, whatever the stage's loss is."""
        return self.decoder.balances_experts or self._is_adalora

    @property
    def _is_adalora(self) -> bool:
        return isinstance(self.network.base_model, peft.AdaLoraModel)

    def _penalty(self, hidden: Hidden) -> Tensor | None:
        """The experts' load-balancing loss plus AdaLoRA's regulariser, where they apply."""
        if not (self.training and self._is_adalora):
            return hidden.router_loss
        penalty = _orthogonality_penalty(self.network)
        return penalty if hidden.router_loss is None else penalty + hidden.router_loss


def _orthogonality_penalty(network: Network) -> Tensor:
    """AdaLoRA's regulariser, which PEFT adds only to a model's own loss."""
    gaps = []
    for name, weight in network.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            rows = weight.float() if ".lora_A." in name else weight.float().T
            gaps.append((rows @ rows.T - torch.eye(len(rows), device=rows.device)).norm())
    return network.active_peft_config.orth_reg_weight * torch.stack(gaps).mean()


def network_weights(weights: Weights) -> dict[str, Tensor]:
    """A `Model`'s weights under its network's names, without a value head's or a critic's."""
    return {
        name.removeprefix(NETWORK): w for name, w in weights.items() if name.startswith(NETWORK)
    }


class LanguageModel(Model):
    """Gives log-probs, and on request values, entropies and last hidden states."""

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
        self.critic: Critic | None = None  # gives the values, in place of the value head
        self._gives_states = states
        self.value_head = nn.Linear(self.head.weight.shape[1], 1) if values else None
        if self.value_head:
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def _outputs(self, batch: Batch, hidden: Hidden) -> Outputs:
        states = hidden.at(batch.sources)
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
    """Scores each completion at its last token, which is found by position and not by pad id."""

    def __init__(self, network: Network, forward: ForwardSettings = DEFAULT_FORWARD) -> None:
        super().__init__(network)
        if not hasattr(unwrap(network), "score"):
            kind = network.config.model_type
            raise UserError(f"A {kind} model cannot be trained as a reward model. Use a decoder.")
        self.decoder = Decoder(unwrap(network), forward)

    def _read(self, batch: Batch) -> Tensor:
        return batch.ends

    def _outputs(self, batch: Batch, hidden: Hidden) -> Outputs:
        return Outputs(scores=self._scores(hidden, batch.ends), penalty=self._penalty(hidden))

    def _scores(self, hidden: Hidden, at: Tensor) -> Tensor:
        model = unwrap(self.network)
        scores = model.score(hidden.at(at))
        return scores[:, 0].float() + getattr(model, "score_bias", 0.0)


class Critic(RewardModel):
    """PPO's value model: a reward model that scores the text before each scored token."""

    def _read(self, batch: Batch) -> Tensor:
        return batch.sources

    def _outputs(self, batch: Batch, hidden: Hidden) -> Outputs:
        return Outputs(values=self._scores(hidden, batch.sources))
