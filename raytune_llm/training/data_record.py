"""Whether a run or a sweep that is resumed has the data that it began with."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from raytune_llm.data.mixing import HeldOutBy
from raytune_llm.data.rows.weights import WEIGHT_KEYS
from raytune_llm.data.sources.files import format_of
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

log = logging.getLogger(__name__)

Stored = Mapping[str, Any]  # a run.json or a sweep.json

# What format 1 read wrongly and still kept, as it shows in a row's JSON.
_MISREAD_KEYS = (*WEIGHT_KEYS, "masked", "type", "system_(?:message|instruction)", "chosen_[a-z]+")
_PASSAGES = "(?:context|passage|paragraph|document|article)s?"
_MISREAD_BY_FORMAT_1 = re.compile(
    rf"""
    "\s* (?: {"|".join(_MISREAD_KEYS)} | {_PASSAGES} ) \s*\\?"\s*:
    | "completion"\s*:\s*\[
    | \A (?=.*"instruction") (?=.*"(?:question|query|problem)")
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def with_recorded_date(job: Job, stored: Stored | None) -> Job:
    if not (stored and stored.get("template_date")):
        return job
    return replace(job, template=job.template.at(datetime.fromisoformat(stored["template_date"])))


def recorded_holding_out(stored: Stored | None) -> HeldOutBy:
    return stored.get("held_out_by", "position") if stored else "tokens"


def is_same_data(stored: Stored, job: Job, plan: Plan) -> bool:
    if stored["format_version"] > 1:
        return stored["data_digests"] == plan.data_record()["data_digests"]
    if stored["data_digests"] == {split: each.token_digest for split, each in plan.counts.items()}:
        return True
    if not _may_be_encoded_otherwise(stored, job, plan):
        return False
    log.warning(
        "This began in format 1, which encoded some of these rows otherwise, so the data cannot be "
        "compared. It goes on with the rows as they are encoded now; held-out rows may differ."
    )
    return True


def _may_be_encoded_otherwise(stored: Stored, job: Job, plan: Plan) -> bool:
    """Format 1 has only a digest of the tokens, which cannot tell that from an edit."""
    sources = [source for split in job.sources.values() for source in split]
    formats = {format_of(getattr(part, "path", "")) for each in sources for part in each.parts}
    earlier = list(stored.get("data", {}).values())
    counts = [*earlier, *(each.record() for each in plan.counts.values())]
    compared = sum(each.rows for each in plan.counts.values())  # of a stream, only its start
    rows = (row.text for each in sources for row in islice(each.rows(), compared))
    if not formats <= {"json", "csv", "tsv", "parquet"}:  # it counted the others' rows wrongly
        return True
    if earlier and compared != sum(
        each["kept"] + sum(each["dropped"].values()) for each in earlier
    ):
        return any('"instances"' in row for row in rows)  # of which it read only the first
    markers = job.template.markers.all
    return (
        bool(job.template.printed_dates)
        or "parquet" in formats
        or any(each["dropped"] or each["cut"] or each["noted"] for each in counts)
        or any(_MISREAD_BY_FORMAT_1.search(row) or any(m in row for m in markers) for row in rows)
    )
