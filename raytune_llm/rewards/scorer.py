"""Scoring conversations and texts with a reward model.

A scorer takes text, never the policy's token ids, so its tokenizer and template are its own.
"""

import copy
import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification

from raytune_llm.data.chat.capabilities import fit_order
from raytune_llm.data.chat.images import images_of, refuse_images
from raytune_llm.data.chat.load import load_template, load_unchanged
from raytune_llm.data.chat.long_text import overlong_part
from raytune_llm.data.chat.probe import asks_again, closes_otherwise
from raytune_llm.data.chat.turns import TurnEncoder
from raytune_llm.data.encode import scored_group
from raytune_llm.data.groups import Completion, Group, Message, Tool
from raytune_llm.data.images.tokens import images_in
from raytune_llm.errors import BadRow, UserError
from raytune_llm.models.adapters import unwrap
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.decoder import Hidden
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import infer
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.model import RewardModel
from raytune_llm.models.origin import ORIGIN_FILE, read_versioned
from raytune_llm.models.row_rope import RowRope
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)

_UNLIMITED = 2**31


class Chat(NamedTuple):
    messages: list[Message]  # the last is the completion to score
    tools: Sequence[Tool] = ()


Scorable = str | Chat


class Score(NamedTuple):
    value: float
    truncated: bool  # the input's start was dropped to fit the model's length limit


class Scorer(Protocol):
    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[Score]: ...


def load_scorer(source: ModelSource, hardware: Hardware) -> Scorer:
    return (TrainedScorer if source.stage == "rm" else ClassifierScorer)(source, hardware)


def require_scoring_images(source: ModelSource) -> None:
    """For a classifier with a vision tower that no `rm` run made. It loads no weights."""
    if not source.tokenizer.load().chat_template:
        raise UserError(f"The reward model {source.name} has no chat template to place an image.")
    if not isinstance(load_meta_model(source, source.labels), GenericForSequenceClassification):
        raise UserError(
            f"The reward model {source.name} has its own way to pool, so it is given only text. "
            "Call it from a function in `reward_funcs` that takes `images`."
        )


def _require_text(items: Sequence[Scorable]) -> None:
    messages = (each for item in items if not isinstance(item, str) for each in item.messages)
    refuse_images(messages, "This reward model cannot see images, and a conversation has one.")


def _end_of(ids: list[int], limit: int) -> list[int]:
    """At most the last `limit` ids. An image that does not fit is left out whole."""
    start = max(len(ids) - limit, 0)
    cut = (placed.stop for placed in images_in(ids) if placed.start < start < placed.stop)
    return ids[next(cut, start) :]


def _value_of(logits: Tensor) -> Tensor:
    """The logit of a one-label model. With two labels, the second minus the first."""
    logits = logits.float()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


class _TwoLabels(RewardModel):
    def _scores(self, hidden: Hidden, at: Tensor) -> Tensor:
        return _value_of(unwrap(self.network).score(hidden.at(at)))


def _template_error(chat: Chat, cause: str) -> UserError:
    return UserError(
        f"The reward model's chat template refuses the conversation that starts with "
        f"{chat.messages[0]!r:.200}: {cause}. Change those rows, or the reward model."
    )


def _scores(model: RewardModel, rows: list[list[int]], hardware: Hardware) -> list[float]:
    readings = infer(model, [Group([], [Completion(ids, [])]) for ids in rows], hardware)
    return [reading.score for (reading,) in readings if reading.score is not None]


class TrainedScorer:
    """A reward model from our own `rm` stage. Chats are encoded exactly as in its training."""

    def __init__(self, source: ModelSource, hardware: Hardware) -> None:
        self._template = load_template(source.tokenizer)
        self._warn_of_earlier_encoding(source)
        self._model = RewardModel(load_frozen(source, hardware))
        self._hardware = hardware
        self._limit = source.positions or _UNLIMITED
        self._sees = source.uses_towers

    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[Score]:
        if not self._sees:
            _require_text(items)
        limit = min(self._limit, max_length or _UNLIMITED)
        rows = [self._ids(item) for item in items]
        scores = _scores(self._model, [_end_of(ids, limit) for ids in rows], self._hardware)
        return [Score(score, len(ids) > limit) for score, ids in zip(scores, rows, strict=True)]

    def _warn_of_earlier_encoding(self, source: ModelSource) -> None:
        origin = source.tokenizer.repo.file(ORIGIN_FILE)
        is_earlier = origin and read_versioned(origin)["format_version"] < 3
        if is_earlier and (asks_again(self._template) or closes_otherwise(self._template)):
            log.warning(
                "%s was trained by an earlier version, which wrote a few tokens around an answer "
                "otherwise than its chat template does. It is now given the template's own text, "
                "so its scores may differ. Train it again to remove that difference.",
                source.name,
            )

    def _ids(self, item: Scorable) -> list[int]:
        if isinstance(item, str):
            end = overlong_part(self._template.tokenizer, item, self._limit)  # the rest is dropped
            return self._template.encode(end or item, is_plain=True)
        try:
            turns = TurnEncoder(self._template, item.tools, {}, self._limit)
            messages = fit_order(item.messages, self._template.capabilities, {})
            group = scored_group(turns, messages[:-1], messages[-1:])
        except BadRow as error:
            raise _template_error(item, error.detail) from None
        return group.prompt + group.completions[0].ids


class ClassifierScorer:
    """Any Hugging Face sequence classifier.

    A standard decoder runs on packed batches if it has one label or sees images. Any other runs its
    own forward on padded ones.
    """

    def __init__(self, source: ModelSource, hardware: Hardware) -> None:
        self._tokenizer = source.tokenizer.load()
        self._backend = copy.deepcopy(self._tokenizer.backend_tokenizer)  # which never truncates
        self._backend.no_truncation()
        self._backend.no_padding()
        self._tokenizer.truncation_side = "left"  # the completion is at the end
        self._tokenizer.padding_side = "right"
        self._template = load_unchanged(source.tokenizer) if self._tokenizer.chat_template else None
        self._network = load_frozen(source, hardware)
        self._hardware = hardware
        self._limit = min(self._tokenizer.model_max_length, source.positions or _UNLIMITED)
        # This class is a decoder and a linear head, read at the last token that is not padding.
        kind = type(unwrap(self._network))
        is_plain = kind.forward is GenericForSequenceClassification.forward and source.labels == 1
        is_standard = issubclass(kind, GenericForSequenceClassification)
        self._sees = source.uses_towers and is_standard and bool(self._template)
        packed = RewardModel if source.labels == 1 else _TwoLabels
        self._packed = packed(self._network) if is_plain or self._sees else None

    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[Score]:
        if not self._sees:
            _require_text(items)
        limit = min(self._limit, max_length or _UNLIMITED)
        untruncated = [self._ids(item, None) for item in items]
        rows = [
            ids if len(ids) <= limit else self._ids(item, limit)
            for item, ids in zip(items, untruncated, strict=True)
        ]
        if self._packed:
            values = _scores(
                self._packed, list(map(self._without_trailing_padding, rows)), self._hardware
            )
        else:
            size = self._micro_batch_size(rows)
            micro_batches = (rows[start : start + size] for start in range(0, len(rows), size))
            values = [
                value for micro_batch in micro_batches for value in self._score_padded(micro_batch)
            ]
        return [
            Score(value, len(ids) > limit) for value, ids in zip(values, untruncated, strict=True)
        ]

    def _ids(self, item: Scorable, limit: int | None) -> list[int]:
        if isinstance(item, str):
            text = item
        elif self._template:
            try:
                text, images = self._template.render(*item), images_of(item.messages)
                end = None if images else overlong_part(self._backend, text, self._limit)
                ids = self._template.encode(end or text, images=images)
            except BadRow as error:
                raise _template_error(item, error.detail) from None
            return _end_of(ids, limit) if limit else ids
        elif any("tool_calls" in turn for turn in item.messages):
            raise UserError("A reward model with no chat template cannot read tool calls.")
        else:
            text = "\n\n".join(
                turn["content"] for turn in item.messages if turn["role"] != "system"
            )
        return self._tokenizer(
            overlong_part(self._backend, text, self._limit) or text,  # the rest is dropped
            split_special_tokens=not isinstance(item, str),
            truncation=bool(limit),
            max_length=limit,
        ).input_ids

    def _without_trailing_padding(self, ids: list[int]) -> list[int]:
        pad = self._network.config.get_text_config().pad_token_id
        return ids[: max((at for at, id in enumerate(ids) if id != pad), default=0) + 1]

    def _micro_batch_size(self, rows: list[list[int]]) -> int:
        """Rows per padded forward pass, or 1 where padding would change the scores.

        A decoder finds a row's end by the config's pad id, so that must be the tokenizer's.
        """
        if not RowRope(unwrap(self._network)).are_alike(map(len, rows)):
            return 1
        pad = self._tokenizer.pad_token_id
        if pad is None or pad != self._network.config.get_text_config().pad_token_id:
            return 1
        return max(self._hardware.micro_batch_tokens // max(map(len, rows), default=1), 1)

    @torch.no_grad()
    def _score_padded(self, rows: list[list[int]]) -> list[float]:
        inputs = self._tokenizer.pad(
            {"input_ids": rows}, padding=len(rows) > 1, return_tensors="pt"
        )
        return _value_of(self._network(**inputs.to(self._hardware.device)).logits).tolist()
