"""Encoding a client's rows and prompts on the driver, with the encoder of `train`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytune_llm.config.paths import user_folder
from raytune_llm.config.stages import STAGES
from raytune_llm.config.train_config import RowKind
from raytune_llm.data.groups import Group
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.shapes import read_conversation
from raytune_llm.data.sources.objects import as_json
from raytune_llm.data.sources.source import RawRow, RowReader
from raytune_llm.errors import BadRow, UserError
from raytune_llm.training.job import Job

log = logging.getLogger(__name__)


class RowEncoder:
    def __init__(self, job: Job) -> None:
        data = job.config.data
        self._encoder, self._folder = job.encoder, user_folder(data.media_dir or ".")
        self._reader = RowReader(Columns().renamed(data.columns), data.image_hosts)
        self._said: set[str] = set()

    def encode(self, row: Any, stage: str | None) -> list[Group]:
        """As that stage reads the row. Without one, as the row's shape suggests."""
        if stage is not None and stage not in STAGES:
            raise UserError(f"`stage` cannot be {stage!r}. Choose one of: {', '.join(STAGES)}.")
        kind = STAGES[stage].row_kind if stage else None
        return self._groups(row, kind if isinstance(kind, str | None) else "prompt")

    def prompt(self, given: Any) -> Any:
        """The ids of a user's message, a list of messages, a row or a group. Ids pass through."""
        if isinstance(given, Group):
            return given.prompt
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            given = {"messages": given}
        return self._groups(given, "prompt")[0].prompt if isinstance(given, Mapping) else given

    def _groups(self, given: Any, kind: RowKind | None) -> list[Group]:
        if not isinstance(given, Mapping):
            raise UserError(f"A row is a dict, such as a line of a dataset, not {given!r:.60}.")
        try:
            (text,) = as_json("The call", [given], self._reader.columns, None)
            raw = RawRow("the row", text, folder=self._folder)
            row = self._reader(raw)
            encoded = replace(self._encoder, kind=kind or _kind_of(self._reader(raw)))(row)
        except BadRow as error:
            raise UserError(f"The row cannot be used ({error.reason}): {error.detail}.") from None
        cut = (
            {"over `cutoff_len`": f"`truncation_strategy` is {encoded.cut}"} if encoded.cut else {}
        )
        for reason, detail in (row.notes | cut).items():
            if reason not in self._said:
                self._said.add(reason)
                log.warning("A row: %s; %s. This is said once.", reason, detail)
        return [group for example in encoded.examples for group in example.groups]


def _kind_of(row: Row) -> RowKind:
    conversation = read_conversation(row)
    if len(conversation.answers) == 2:
        return "pair"
    if conversation.text is not None:
        return "supervised"
    if conversation.is_desirable is not None:
        return "labelled"
    has_answer = conversation.answers or any(m["role"] == "assistant" for m in conversation.prompt)
    return "supervised" if has_answer else "prompt"
