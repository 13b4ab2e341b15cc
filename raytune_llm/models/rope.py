"""Stretching rotary positions, as changes to a model's config."""

import logging
import math
from dataclasses import replace
from typing import Any

from raytune_llm.errors import UserError
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)


def with_rope_scaling(source: ModelSource, length: int | None = None) -> ModelSource:
    """Long enough for `length` tokens. For inference: as it was trained, else twice as long."""
    if (kind := source.settings.rope_scaling) is None:
        return source
    stored = source.base_config.get("rope_parameters") or {}
    # A model with sliding layers has an entry for each kind, and only the full layers see far.
    own = stored.get("full_attention") or stored
    if "rope_theta" not in own or not source.positions:
        return _unchanged(source, "the model has no rotary positions")
    if length is None and (source.config_changes or own["rope_type"] != "default"):
        return _unchanged(source, "the model keeps the scaling that it was trained with")
    if length is not None and length <= source.positions:
        return _unchanged(source, f"the model takes {source.positions} tokens as it is")
    if own["rope_type"] != "default":
        raise UserError(
            f"{source.base} is scaled already ({own['rope_type']}). Leave `rope_scaling` out, and "
            f"keep `cutoff_len` within {source.positions}."
        )

    original = source.base_config["max_position_embeddings"]
    factor = math.ceil(length / original) if length else 2
    scaled: dict[str, Any] = own | {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        scaled["original_max_position_embeddings"] = original
    if kind == "llama3":
        scaled |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    log.info("RoPE is scaled by %d (%s), to %d positions.", factor, kind, factor * original)
    changes = {
        "rope_parameters": scaled if own is stored else stored | {"full_attention": scaled},
        "max_position_embeddings": original if kind == "dynamic" else factor * original,
    }
    return replace(source, config_changes=changes)


def _unchanged(source: ModelSource, reason: str) -> ModelSource:
    log.warning("`rope_scaling` has no effect, because %s.", reason)
    return source
