"""How a run of an earlier version encoded its conversations otherwise than they are encoded now.

A run stores a digest of its tokens, which cannot tell a new encoding from edited data. So this
names the changes of encoding that can apply to the run's template and rows.
"""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from raytune_llm.config.train_config import ANSWERS
from raytune_llm.data.chat.capabilities import DEFAULT_TOOLS, STRAY_RESULT
from raytune_llm.data.chat.probe import (
    ANSWER,
    QUESTION,
    asks_again,
    closes_otherwise,
    find_think_prefix,
)
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.thoughts import END_THINK
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

# As they show in a row's JSON.
_REASONING = re.compile(
    r'"(?:reasoning_content|reasoning|thinking)\\?"|/think[>\]]|<channel\|>', re.I
)
_TOOLS = re.compile(r"tool|function")
_DROPPED_MEDIA = "image, audio or video"  # the reason that those rows were counted under
_KWARGS = re.compile('"chat_template_kwargs"')


def encoding_changes(stored: Mapping[str, Any], job: Job, plan: Plan) -> list[str]:
    """A clause for each. Empty if the rows must have the tokens that they had."""
    if job.config.row_kind == "text":
        return []
    count = sum(each.rows for each in plan.counts.values())  # of a stream, only its start
    earlier = [
        each["kept"] + sum(each["dropped"].values()) for each in stored.get("data", {}).values()
    ]
    if earlier and sum(earlier) != count:
        return []
    if any(each.images for each in plan.counts.values()) and any(
        _DROPPED_MEDIA in each["dropped"] for each in stored.get("data", {}).values()
    ):
        return ["rows with images are no longer dropped"]
    if stored["format_version"] > 2:
        return []

    def has(pattern: re.Pattern[str]) -> bool:
        sources = (source for split in job.sources.values() for source in split)
        return any(
            pattern.search(row.text) for each in sources for row in islice(each.rows(), count)
        )

    template, kind = job.template, job.config.row_kind
    has_answers = kind in (*ANSWERS, "answered prompt")
    # Gemma 4 opens a thought only after a tool's result.
    may_open = template.capabilities.thought.end != END_THINK and template.kwargs.get(
        "enable_thinking"
    )
    changes = {
        "an answer without reasoning follows the thought that the template's prompt ends with": (
            has_answers and (find_think_prefix(template).strip() or (may_open and has(_TOOLS)))
        ),
        "an answer ends with the token that ends the template's turn": (
            has_answers and (asks_again(template) or _stops_later(template))
        ),
        "a reward model reads the conversation as the template finishes it": (
            kind == "scored pair" and (asks_again(template) or closes_otherwise(template))
        ),
        "tools that the template has no place for are written in a default format": any(
            DEFAULT_TOOLS in each.noted for each in plan.counts.values()
        ),
        "a tool's result that the template would skip is given as the user's": any(
            STRAY_RESULT in each.noted for each in plan.counts.values()
        ),
        "reasoning is marked, and kept in earlier turns, as the template does it": has(_REASONING),
        "a row's `chat_template_kwargs` are read": has(_KWARGS),
    }
    return [change for change, applies in changes.items() if applies]


def _stops_later(template: ChatTemplate) -> bool:
    """Whether another marker, which those formats stopped at, comes before the stop token."""
    ending = template.encode(template.render([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2])
    added = template.tokenizer.get_added_tokens_decoder()
    markers = [id for id in ending if id in added and added[id].content.strip()]
    return template.stop_ids[0] in markers[1:] and markers[0] != template.stop_ids[0]
