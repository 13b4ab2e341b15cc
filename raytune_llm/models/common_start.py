"""Computing once the tokens that all groups of a pass start with, such as a system prompt.

before   S S a a a S S b b
after    S S a a a b b        both see the first span
"""

from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.batch import Batch, Span
from raytune_llm.models.hardware import to_device

_LEAST_SAVING = 0.03  # below that, gathering the keys costs as much


class Shortened(NamedTuple):
    spans: list[Span]
    kept: Tensor  # [fewer tokens] their indices in the batch
    places: Tensor  # [tokens] where each of the batch's is among those


def shorten(batch: Batch) -> Shortened | None:
    firsts = list(map(_first_span, batch.groups))
    columns = zip(*(first[:-1] for first in firsts), strict=False)  # each span keeps a token
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    if shared * (len(firsts) - 1) < _LEAST_SAVING * len(batch.ids):
        return None
    spans, kept, places = [Span(0, shared)], list(range(shared)), []
    for span in batch.spans:
        skipped, prompt = (shared, 0) if span.prompt is None else (0, span.prompt + 1)
        spans.append(Span(len(kept), span.length - skipped, prompt))
        places += [*range(skipped), *range(len(kept), len(kept) + spans[-1].length)]
        kept += range(span.start + skipped, span.start + span.length)
    device = batch.ids.device
    return Shortened(spans, to_device(kept, device), to_device(places, device))


def _first_span(group: Group) -> list[int]:
    return group.prompt + (group.completions[0].ids if len(group.completions) == 1 else [])
