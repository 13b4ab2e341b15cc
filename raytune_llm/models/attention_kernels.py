"""The fused kernels that take a whole packed batch, and which of them can be trusted here.

Each is compared with attention by span on first use, for each shape of heads. One that differs or
fails is dropped, and the next one is tried.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from raytune_llm.models.batch import Span
from raytune_llm.models.flex import attend_flexibly
from raytune_llm.models.kernel_check import cause_of, kernel_agrees, log_dropped, random_inputs

if TYPE_CHECKING:
    from raytune_llm.models.attention import AttentionParams
    from raytune_llm.models.packed_layout import PackedLayout

Attend = Callable[[Tensor, Tensor, Tensor, "PackedLayout", "AttentionParams"], Tensor]


class Kernel(NamedTuple):
    name: str
    attend: Attend


def attend_at_once(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: "PackedLayout",
    params: "AttentionParams",
    shares_heads: bool = False,
) -> Tensor:
    """The variable-length kernel, with the prompt's keys gathered in front of each span's."""
    offsets = layout.offsets.to(query.device)  # a frozen model may be spread over several GPUs

    def as_keys(states: Tensor) -> Tensor:
        states = states[0].transpose(0, 1)
        if layout.key_index is not None:
            states = states.index_select(0, layout.key_index.to(states.device))
        if shares_heads:
            return states.contiguous()
        return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)

    options: dict[str, Any] = {"enable_gqa": True} if shares_heads else {}
    # The kernel aligns a span's last query with its last key, which is what a shared prompt needs.
    output = varlen_attn(
        query[0].transpose(0, 1),
        as_keys(key),
        as_keys(value),
        offsets[0],
        offsets[1],
        max(layout.query_lengths),
        max(layout.key_lengths),
        scale=params.scale,
        window_size=(params.window.size - 1 if params.window else -1, 0),
        **options,
    )
    assert isinstance(output, Tensor)
    return output[None]


def _attend_by_mask(
    query: Tensor, key: Tensor, value: Tensor, layout: "PackedLayout", params: "AttentionParams"
) -> Tensor:
    return attend_flexibly(query, key, value, layout.mask(params.window, query.device), params)


VARLEN = Kernel("the variable-length kernel", attend_at_once)
VARLEN_GQA = Kernel("the kernel for shared key heads", partial(attend_at_once, shares_heads=True))
FLEX = Kernel("FlexAttention", _attend_by_mask)


def varlen_kernels(query: Tensor, key: Tensor) -> list[Kernel]:
    """The faster first. An older torch has no `enable_gqa`."""
    shares_heads = _HAS_GQA and query.shape[1] > key.shape[1]
    return [VARLEN_GQA, VARLEN] if shares_heads else [VARLEN]


_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters

# Two lengths, since a compiled kernel is specialised to the first that it meets.
_PROBES = (
    [Span(0, 70), Span(70, 150, 0), Span(220, 1, 0), Span(221, 60)],
    [Span(0, 3), Span(3, 270), Span(273, 20, 1), Span(293, 90, 2), Span(383, 40, 1)],
)
_verdicts: dict[tuple[Any, ...], bool] = {}


def trusted_kernel(
    kernels: Sequence[Kernel],
    plain: Attend,
    query: Tensor,
    key: Tensor,
    layout: "PackedLayout",
    params: "AttentionParams",
) -> Kernel | None:
    """The first that agrees with `plain` on heads like these."""
    for kernel in kernels:
        if (case := _case(kernel, query, key, params)) not in _verdicts:
            _verdicts[case] = query.is_meta or _agrees(kernel, plain, query, key, layout, params)
        if _verdicts[case]:
            return kernel
    return None


def drop_kernel(
    kernel: Kernel, query: Tensor, key: Tensor, params: "AttentionParams", error: Exception
) -> None:
    """For one that passed its comparison, and failed later."""
    log_dropped(f"Attention does without {kernel.name}", cause_of(error))
    _verdicts[_case(kernel, query, key, params)] = False


def _case(kernel: Kernel, query: Tensor, key: Tensor, params: "AttentionParams") -> tuple[Any, ...]:
    heads = query.shape[1], key.shape[1], key.shape[3]
    scores = params.scale, params.softcap, params.sinks is None
    return kernel.name, query.device, query.dtype, heads, scores, torch.is_grad_enabled()


def _agrees(
    kernel: Kernel,
    plain: Attend,
    query: Tensor,
    key: Tensor,
    layout: "PackedLayout",
    params: "AttentionParams",
) -> bool:
    from raytune_llm.models.attention import Window  # that module imports this one

    heads, key_heads, size = query.shape[1], key.shape[1], key.shape[3]
    # Scores that are large enough for a cap to change them, and sinks that compete with those.
    spread = (params.softcap or 5) / 3

    def run(
        attend: Attend, probe: "PackedLayout", window: Window | None, *inputs: Tensor
    ) -> Tensor:
        queries, keys, values, *sinks = inputs
        own = replace(params, window=window, sinks=sinks[0] if sinks else None, selected=None)
        return attend(queries, keys, values, probe, own)

    for spans, window in zip(_PROBES, (None, Window(200)), strict=True):
        probe, tokens = replace(layout, spans=spans), sum(span.length for span in spans)
        shapes = [(1, count, tokens, size) for count in (heads, key_heads, key_heads)]
        queries, keys, values, sinks = random_inputs([*shapes, (heads,)], query.device, query.dtype)
        inputs = [queries * (spread / (params.scale * size**0.5)), keys, values]
        if not kernel_agrees(
            partial(run, kernel.attend, probe, window),
            partial(run, plain, probe, window),
            inputs if params.sinks is None else [*inputs, sinks + 3 * spread],
            f"Attention does without {kernel.name}",
            gradients=torch.is_grad_enabled(),
        ):
            return False
    return True
