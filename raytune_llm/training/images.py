"""Whether a run may meet images, and whether each of its models can see them.

A run keeps its vision towers if its counted rows have images. If the rows cannot all be counted
beforehand, it keeps them unless something in it could not see one, and then the first image that
comes stops the run. No model ever scores a prompt without its images.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import warn_of_unused
from raytune_llm.config.paths import is_url
from raytune_llm.data.counts import RowCounts, Tables
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.errors import UserError
from raytune_llm.models.source import ModelSource
from raytune_llm.training.job import Job

# A tower reads the pixels that another checkpoint's processor gives only if these agree.
_PIXEL_FORMAT = (
    *("image_mean", "image_std", "rescale_factor", "max_image_size"),
    *("patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size"),
)
_TEXT_ONLY = "is sent only text"


def settle_images(job: Job, counts: Mapping[str, RowCounts]) -> Job:
    """The job for these rows. Raises if they have images that one of its models cannot see."""
    has_images = any(each.images for each in counts.values())
    if not (has_images or (job.has_uncounted_rows and job.config.row_kind != "text")):
        return _without_towers(job, "the rows have no images")
    if not (has_images or job.model.tokenizer.processor):  # it encodes no row that has one
        return _without_towers(job, "the model takes no images")
    try:
        _require_sight(job)
    except UserError as error:
        if has_images:
            raise UserError(f"The rows have images. {error}") from None
        refusal = f"An image has come during the run. {error}"
        return replace(_without_towers(job, "this run cannot take images"), image_refusal=refusal)
    job = _with_towers(job)
    if job.config.tuning.unfrozen_vision_parts:
        from raytune_llm.models.loading import tuned_meta_model

        tuned_meta_model(job.model, job.config.tuning, job.labels)  # raises if one has no target
    return job


def refusing_images(tables: Tables, refusal: str) -> Iterator[pa.Table]:
    """The tables of a stream, up to the first that has an image."""
    for table in tables():
        (counts := RowCounts()).add(table)
        if counts.images:
            raise UserError(refusal)
        yield table


def _without_towers(job: Job, reason: str) -> Job:
    tuning = job.config.tuning
    if tuning.freeze_language_model:
        raise UserError(f"`freeze_language_model` leaves nothing to train, because {reason}.")
    warn_of_unused({part.value: reason for part in tuning.unfrozen_vision_parts})
    return job


def _with_towers(job: Job) -> Job:
    def reading_ids(other: ModelSource | None) -> ModelSource | None:
        return other and other.seeing_with(job.model.tokenizer.processor)

    return replace(
        job,
        model=replace(job.model, uses_towers=True),
        reward_models=[replace(each, uses_towers=True) for each in job.reward_models],
        reference_model=reading_ids(job.reference_model),
        teacher_model=reading_ids(job.teacher_model),
    )


def _require_sight(job: Job) -> None:
    own = _processor_of("model", job.model)
    _refuse_servers(job)
    own.load()
    for model in job.reward_models:
        _processor_of("reward model", model).load()
        if model.stage != "rm":
            from raytune_llm.rewards.scorer import require_scoring_images

            require_scoring_images(model)
    for role in ("reference", "teacher", "critic"):
        for other in job.models[role]:
            _require_same_pixels(role, other, own)


def _processor_of(role: str, model: ModelSource) -> ProcessorSource:
    if model.tokenizer.processor is None:
        raise UserError(
            f"The {role} {model.name} cannot see images. Use one with a vision tower and its "
            "processor."
        )
    return model.tokenizer.processor


def _refuse_servers(job: Job) -> None:
    config = job.config
    if not isinstance(config, OnlineConfig):
        return
    if config.samples and config.servers.rollout_url:
        raise UserError(f"A rollout server {_TEXT_ONLY}. Leave it out, to sample in the job.")
    if job.model.is_sampled_outside:
        raise UserError(f"In training, vLLM {_TEXT_ONLY}. Leave `infer_backend` out.")
    if config.teacher.routes:
        raise UserError(f"A teacher server {_TEXT_ONLY}. Give its model as `teacher_model`.")
    if any(map(is_url, config.rewards.reward_model)):
        raise UserError(
            f"A reward server {_TEXT_ONLY}. Give its model as `reward_model`, or call it from a "
            "function in `reward_funcs` that takes `images`."
        )


def _require_same_pixels(role: str, model: ModelSource, policys: ProcessorSource) -> None:
    """A model that reads the policy's ids is given the pixels of the policy's processor too."""
    theirs = _processor_of(role, model)
    if theirs.repo == policys.repo:
        return
    formats = _pixel_format(theirs), _pixel_format(policys)
    if differing := [key for key in formats[0] if formats[0][key] != formats[1][key]]:
        raise UserError(
            f"The {role} {model.name} reads the policy's image tokens, and its processor has "
            f"another {differing[0]}. Use a model of the policy's family."
        )


def _pixel_format(source: ProcessorSource) -> dict[str, Any]:
    images = source.load().image_processor
    stored = images.to_dict()
    own = {"placeholder token": source.placeholder_id, "class": type(images).__name__}
    return own | {f"`{key}`": stored.get(key) for key in _PIXEL_FORMAT}
