"""Applying `image_max_pixels`, `image_min_pixels` and `image_processor_kwargs` to a processor."""

import json
import logging
from dataclasses import replace
from functools import cache

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import changed
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.sizes import Settings, limited
from raytune_llm.data.rows.columns import listed
from raytune_llm.errors import UserError, first_line

log = logging.getLogger(__name__)

_OF_A_CALL = {"return_tensors", "data_format", "input_data_format", "device", "disable_grouping"}


def with_options(source: ProcessorSource | None, settings: ModelSettings) -> ProcessorSource | None:
    if not (given := changed(settings, "image_")):
        return source
    if source is None:
        _warn(dict.fromkeys(given, "it takes no images"), settings.model_name_or_path)
        return None
    if kwargs := settings.image_processor_kwargs:
        source = _with_kwargs(source, kwargs)
    try:
        processor = source.load()
    except UserError as error:  # it can still be used for text
        _warn(dict.fromkeys(given, f"its processor fails. {error}".rstrip(".")), source.repo.name)
        return source
    changes, unused = limited(
        json.loads(processor.image_processor.to_json_string()),
        settings.image_max_pixels,
        settings.image_min_pixels,
        getattr(processor, "spatial_merge_size", 1),
    )
    _warn(unused, source.repo.name)
    return _changed(source, changes)


def _with_kwargs(source: ProcessorSource, kwargs: Settings) -> ProcessorSource:
    import PIL.Image

    processor = source.load()
    valid = processor.image_processor.valid_kwargs.__annotations__.keys() - _OF_A_CALL
    if unknown := sorted(kwargs.keys() - valid):
        raise UserError(
            f"`image_processor_kwargs` has {listed(unknown)}, which the processor of {source.repo} "
            f"does not read. It reads {', '.join(sorted(valid))}."
        )
    of_each_call = getattr(processor, "images_kwargs", {})
    if fixed := [key for key, value in kwargs.items() if of_each_call.get(key, value) != value]:
        raise UserError(
            f"The processor of {source.repo} sets {listed(fixed)} itself on each call, so a saved "
            "model could not keep your value. Leave it out of `image_processor_kwargs`."
        )
    source = _changed(source, kwargs)
    try:
        source.model_inputs(PIL.Image.new("RGB", (64, 64)))
    except Exception as error:  # a wrong value can raise nearly anything
        raise UserError(f"`image_processor_kwargs` cannot be used: {first_line(error)}") from None
    return source


def _changed(source: ProcessorSource, changes: Settings) -> ProcessorSource:
    if not changes:
        return source
    settings = json.loads(source.settings or "{}")
    if isinstance(size := changes.get("size"), dict):  # Qwen's older names, which win over `size`
        older = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        settings |= {key: value for key, value in older.items() if key in settings}
    return replace(source, settings=json.dumps(settings | changes, sort_keys=True))


def _warn(unused: dict[str, str], model: str) -> None:
    for key, reason in unused.items():
        _warn_once(f"`{key}` has no effect on {model}, because {reason}.")


@cache
def _warn_once(message: str) -> None:
    """A run finds its model again as the reference, and for its final predictions."""
    log.warning("%s", message)
