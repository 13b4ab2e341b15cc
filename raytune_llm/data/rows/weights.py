"""How much a turn counts in the loss, under each name that datasets give it."""

from typing import Any

from raytune_llm.data.groups import Message
from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.parts import are_parts
from raytune_llm.data.rows.values import is_blank, number_of

# With each of these, 0 or false masks the turn. The first are clear enough to name a column too.
MASK_COLUMNS = ("loss_mask", "step_loss_mask", "loss_scale", "loss_weight", "trainable")
WEIGHT_KEYS = (*MASK_COLUMNS, "loss", "weight", "train", "training")
_KEYS = frozenset((*WEIGHT_KEYS, "mask", "masked"))
_SPAN_KEYS = ("train_detail", "training_detail")  # Axolotl's masks for stretches of a text


def read_weight(turn: dict[str, Any], content: Any, field: str) -> dict[str, float]:
    """The `weight` key of the turn's message, if the turn or its typed parts give one."""
    if any(not is_blank(turn.get(key)) for key in _SPAN_KEYS):
        raise _partly_masked(field)
    of_parts = {_weight(part, field) for part in content} if are_parts(content) else set()
    own = _weight(turn, field)
    weights = {own if weight is None else weight for weight in of_parts} or {own}
    if weights == {None}:
        return {}
    first, *others = {1.0 if weight is None else weight for weight in weights}
    if others:
        raise _partly_masked(field)
    return {"weight": first}


def weight_of(message: Message) -> float:
    return message.get("weight", 1.0)


def _partly_masked(field: str) -> BadRow:
    return BadRow("partly trained turn", f"`{field}` masks some of its text; mask all or none")


def _weight(turn: dict[str, Any], field: str) -> float | None:
    """Several keys multiply, so any one of them can mask."""
    if _KEYS.isdisjoint(turn):
        return None
    if number_of(turn.get("mask")) is not None:
        raise BadRow(
            "ambiguous mask",
            f"`{field}.mask` has opposite meanings in different datasets; call it `loss_mask` if 1 "
            "means trained, or `masked` if it means not trained",
        )
    weight = None
    for key in (*WEIGHT_KEYS, "masked"):
        if is_blank(turn.get(key)):
            continue
        if (number := number_of(turn[key])) is None or number < 0:
            raise BadRow("wrong type", f"`{field}.{key}` must be true, false or a number from 0")
        factor = float(not number) if key == "masked" else number  # torchtune's
        weight = factor if weight is None else weight * factor
    return weight
