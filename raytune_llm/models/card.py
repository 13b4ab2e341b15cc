"""The README.md that a hub shows for a saved model."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from raytune_llm.models.source import ModelSource


def model_card(
    title: str,
    source: ModelSource,
    library: str,
    tags: Iterable[str],
    text: str,
    figures: Mapping[str, float],
) -> str:
    header: dict[str, Any] = {"library_name": library, "tags": ["raytune-llm", *tags]}
    if source.base.hub == "hf":  # the hub accepts only its own ids here
        header["base_model"] = source.base.name
    rows = "".join(
        f"| {key} | {value:.4g} |\n" for key, value in figures.items() if value is not None
    )
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\n{text}\n\n"
        f"| Metric | Value |\n|---|---|\n{rows}"
    )
