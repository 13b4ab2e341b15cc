"""Limits on an image's pixels, as changes to the image processor's own settings.

Processors are told apart by the settings that they have, not by their names.
"""

import math
from typing import Any, NamedTuple

Settings = dict[str, Any]

_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # all that Gemma 4 allows


class Limited(NamedTuple):
    changes: Settings
    unused: dict[str, str]  # the options that have no effect, each with the reason


def limited(own: Settings, most: int | None, least: int | None, merge: int = 1) -> Limited:
    """`own` are all of the image processor's settings. A token has `merge` patches on each side."""
    if (changes := _as_area(own, most, least)) is not None:
        return Limited(changes, {})
    unused = {"image_min_pixels": "the processor has no lower limit to set"} if least else {}
    lowered = _lowered(own, most, merge) if most else {}
    if most and not lowered:
        unused["image_max_pixels"] = (
            "the processor has no upper limit to set; see `image_processor_kwargs`"
            if lowered is None
            else "the processor's own limit is within it, or is the lowest that it takes"
        )
    return Limited(lowered or {}, unused)


def _as_area(own: Settings, most: int | None, least: int | None) -> Settings | None:
    """For a processor that keeps an image's own size within two bounds, as Qwen's does."""
    size = own.get("size") or {}
    if "merge_size" in own and "max_image_tokens" in own:
        token = (own["patch_size"] * own["merge_size"]) ** 2
        low, high = _bounds(
            own.get("min_image_tokens", 1),
            own["max_image_tokens"],
            least and math.ceil(least / token),
            most and max(most // token, 1),
        )
        return {"min_image_tokens": low, "max_image_tokens": high} if most or least else {}
    if "merge_size" in own and size.get("shortest_edge") and size.get("longest_edge"):
        low, high = _bounds(size["shortest_edge"], size["longest_edge"], least, most)
        size = {"shortest_edge": low, "longest_edge": high}  # areas, despite their names
        return {"size": size} if most or least else {}
    return None


def _bounds(low: int, high: int, least: int | None, most: int | None) -> tuple[int, int]:
    """A bound that is given wins over the processor's other one."""
    return least or min(low, most or low), most or max(high, least or high)


def _lowered(own: Settings, most: int, merge: int) -> Settings | None:
    """None if it has no such setting. A limit is never raised, as a tower may take no more."""
    size = own.get("size") or {}
    if soft_tokens := own.get("max_soft_tokens"):
        token = (own["patch_size"] * own["pooling_kernel_size"]) ** 2
        fitting = max((n for n in _SOFT_TOKENS if n * token <= most), default=_SOFT_TOKENS[0])
        return {"max_soft_tokens": fitting} if fitting < soft_tokens else {}
    if own.get("max_patches") and size.get("height") and "patch_size" not in own:
        tiles = max(most // (size["height"] * size["width"]), own.get("min_patches") or 1)
        return {"max_patches": tiles} if tiles < own["max_patches"] else {}
    if longest := size.get("longest_edge"):
        # An edge is rounded up to whole tiles or tokens.
        unit = _edge(own.get("max_image_size")) or merge * _edge(own.get("patch_size")) or 1
        edge = max(math.isqrt(most) // unit, 1) * unit
        edges = {key: min(value, edge) for key, value in size.items() if value}
        return {"size": edges} if edge < longest else {}
    return None


def _edge(size: Settings | int | None) -> int:
    return max(filter(None, size.values())) if isinstance(size, dict) else size or 0
