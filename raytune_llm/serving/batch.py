"""Answering the rows of a dataset. A row that cannot be answered gets a line that says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytune_llm.config.option import user_path
from raytune_llm.config.serve import InferConfig
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.shapes import Row, read_conversation
from raytune_llm.data.sources.find import find_plain_sources
from raytune_llm.data.sources.source import RawRow, Source
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request, Sample, joined
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.models.rope import with_rope_scaling
from raytune_llm.models.source import ModelSource, find_language_model, require_packages
from raytune_llm.serving.schema import Sampling
from raytune_llm.serving.speaker import Speaker

Record = dict[str, Any]


@dataclass(frozen=True)
class BatchJob:
    config: InferConfig
    model: ModelSource
    speaker: Speaker
    sources: list[Source]
    output: Path

    @classmethod
    def prepare(cls, config: InferConfig) -> "BatchJob":
        output, sources = user_path(config.infer.output_file), find_plain_sources(config.data)
        if output.is_dir() or (output.exists() and not config.infer.overwrite_output_file):
            raise UserError(f"{output} exists. Name another file, or set `overwrite_output_file`.")
        for source in sources:
            if next(source.rows(), None) is None:
                raise UserError(f"{source.name} has no rows.")
        model = with_rope_scaling(find_language_model(config.model))
        require_packages(model)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write to {output}: {error.strerror}.") from None
        return cls(config, model, Speaker.of(model.name, model, config), sources, output)

    def answer(self, rows: Sequence[tuple[int, int, Any]], sampler: LocalSampler) -> list[Record]:
        """Each row comes with its place in the whole input, and its source's."""
        records, asked = [], []
        for index, source, fields in rows:
            raw = RawRow(*fields)
            records.append(record := {"row": raw.place})
            try:
                asked.append((record, *self._ask(raw, self.sources[source], index, record)))
            except BadRow as error:
                record["error"] = f"{error.reason}: {error.detail}"
            except UserError as error:
                record["error"] = str(error)
        samples = joined(sampler.stream([request for _, request, _ in asked]))
        for (record, _, reader), sample in zip(asked, samples.values(), strict=True):
            record |= _written(sample, reader)
        return records

    def _ask(
        self, raw: RawRow, source: Source, index: int, record: Record
    ) -> tuple[Request, ReplyReader | None]:
        if raw.fault:
            raise BadRow("does not fit the header", raw.fault)
        row = Row(raw.text, source.columns)
        record["input"] = row.cells
        conversation = read_conversation(row)
        sampling = Sampling.model_validate({"seed": self.config.infer.seed << 31 | index})
        if conversation.answers:
            record["label"] = conversation.answers[0]["content"]
        if conversation.text is not None:
            ids = self.speaker.template.encode(conversation.text, is_plain=True)
            return self.speaker.requests(ids, sampling, continues_text=True)[0], None
        (request,), reader = self.speaker.answer(conversation, sampling)
        return request, reader()


def _written(sample: Sample, reader: ReplyReader | None) -> Record:
    if sample.error and not isinstance(sample.error, UserError | FloatingPointError):
        raise sample.error
    if sample.error:
        return {"error": str(sample.error)}
    record: Record = {"predict": sample.text, "finish_reason": sample.finish}
    if reader:
        reply = reader.read(sample.text, is_last=True)
        more = {"reasoning_content": reply.reasoning, "tool_calls": reply.calls}
        record |= {"predict": reply.content} | {name: part for name, part in more.items() if part}
    return record
