"""Running a model's decoder on a batch: flat where that is right, else as plain rows."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import first_line
from raytune_llm.models.attention import FLAT, Layout
from raytune_llm.models.batch import Batch, make_batch

log = logging.getLogger(__name__)

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Trunk:
    """A batch in, the last hidden state of each of its tokens out: [tokens, hidden]."""

    def __init__(self, model: Any) -> None:
        self._decoder = model.base_model
        obstacle = _known_obstacle(model) or self._try_flat(model)
        self.is_flat = obstacle is None
        if obstacle:
            name = model.config.model_type
            log.warning("%s runs on plain, padded rows, which is slower: %s.", name, obstacle)

    def __call__(self, batch: Batch) -> Tensor:
        return self._flat(batch) if self.is_flat else self._plain(batch)

    def _flat(self, batch: Batch) -> Tensor:
        return self._decoder(
            input_ids=batch.ids[None],
            position_ids=batch.positions[None],
            # Without one, transformers searches the positions for rows, and waits for the GPU.
            attention_mask=torch.ones_like(batch.ids, dtype=torch.bool)[None],
            use_cache=False,
            flat_layout=Layout(batch.spans, batch.ids.device),
        ).last_hidden_state[0]

    def _plain(self, batch: Batch) -> Tensor:
        rows: list[Tensor] = []
        row_of_token: list[int] = []
        for group in batch.groups:
            row_of_token += [len(rows)] * len(group.prompt)
            for completion in group.completions:
                row_of_token += [len(rows)] * len(completion.ids)
                rows.append(torch.tensor(group.prompt + completion.ids))
        padded = pad_sequence(rows, batch_first=True, padding_value=-1).to(batch.ids.device)
        hidden = self._decoder(
            input_ids=padded.clamp(min=0), attention_mask=(padded >= 0).long(), use_cache=False
        ).last_hidden_state
        return hidden[row_of_token, batch.positions]

    @torch.no_grad()
    def _try_flat(self, model: Any) -> str | None:
        """Switch to flat attention, unless a few tokens then come out differently."""
        completions = [Completion.trained([11, 12]), Completion.trained([13, 14, 15])]
        groups = [Group([3, 4, 5], completions[:1]), Group([6, 7, 8, 9], completions)]
        batch = make_batch(groups, model.device)
        own_attention = model.config._attn_implementation
        expected = self._plain(batch).float()

        model.set_attn_implementation(FLAT)
        try:
            error = (self._flat(batch) - expected).norm(dim=-1) / expected.norm(dim=-1)
        except (TypeError, AttributeError, RuntimeError) as failure:
            obstacle = f"its attention does not take flat batches ({first_line(failure)})"
        else:
            # The median, because rounding can send a token to another expert.
            if error[groups[0].size :].median() <= tolerance(model.dtype):
                return None
            obstacle = "flat batches change its outputs"
        model.set_attn_implementation(own_attention)
        return obstacle


def tolerance(dtype: torch.dtype) -> float:
    """The relative gap that rounding explains, between two ways to run one model."""
    return 1e-3 if dtype == torch.float32 else 0.08


def _known_obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    if not model.is_backend_compatible() or getattr(config, "alibi", False):
        return "its attention cannot be replaced"
    if set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return "it has layers other than full and sliding attention"
    return None
