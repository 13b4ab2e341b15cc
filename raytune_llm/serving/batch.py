"""Batch inference over the rows of a dataset. A row that fails gets a record with an `error`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pydantic

from raytune_llm.config.paths import user_path
from raytune_llm.config.serve import GeneratorConfig, InferConfig
from raytune_llm.data.chat.images import images_of
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.groups import Example, Group
from raytune_llm.data.rows.images import without_inline_images
from raytune_llm.data.rows.shapes import read_conversation
from raytune_llm.data.sources.files import DataFile
from raytune_llm.data.sources.find import find_plain_sources
from raytune_llm.data.sources.source import RawRow, Source
from raytune_llm.errors import BadRow, UserError
from raytune_llm.generation.protocol import Request, Sample, join_deltas
from raytune_llm.generation.sampler import LocalSampler, load_sampler
from raytune_llm.models.find import find_language_model, require_packages, with_rope_scaling
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.source import ModelSource
from raytune_llm.openai_api.errors import describe_invalid
from raytune_llm.openai_api.images import with_towers
from raytune_llm.openai_api.input_processor import InputProcessor
from raytune_llm.openai_api.schema import Sampling

FIRST_ROWS = 64  # of each source, which are checked before a model loads

Record = dict[str, Any]
BatchWorker = Callable[[list[Any]], list[Record]]


class BatchJob(Protocol):
    """Work that replicas of a model can divide among them. Items and records are JSON."""

    @property
    def config(self) -> GeneratorConfig: ...

    @property
    def models(self) -> list[ModelSource]:
        """Those that `start` loads, the one that generates first."""

    def items(self) -> Iterator[Any]: ...

    def start(self, hardware: Hardware) -> BatchWorker:
        """Loads the model. The worker returns a record for each item."""


class RowRequest(NamedTuple):
    """A row that is ready for the sampler."""

    record: Record
    example: Example
    request: Request
    reader: ReplyReader | None


def find_generation_model(config: GeneratorConfig) -> ModelSource:
    model = with_rope_scaling(find_language_model(config.model))
    require_packages(model)
    return model


@dataclass(frozen=True)
class BatchInference:
    """The `BatchJob` that generates a completion for each row."""

    config: GeneratorConfig
    model: ModelSource
    processor: InputProcessor
    sources: Sequence[Source]
    seed: int
    only: set[tuple[int, int]] | None = None  # only these rows, as (source index, row index)
    constraint: dict[str, Any] = field(default_factory=dict)  # fields of each row's request

    @classmethod
    def build(
        cls, config: GeneratorConfig, sources: Sequence[Source], seed: int
    ) -> "BatchInference":
        for source in sources:
            if next(source.rows(), None) is None:
                raise UserError(f"{source.name} has no rows.")
        model = with_towers(find_generation_model(config), config.sampler)
        processor = InputProcessor.build(model.name, model, config)
        return cls(config, model, processor, sources, seed).refusing_images(processor.image_refusal)

    def refusing_images(self, refusal: str | None) -> "BatchInference":
        """With a `refusal`, an image in the first rows raises. A later one fails its row."""
        if not refusal:
            return self
        for source in self.sources:
            for raw in islice(source.rows(), FIRST_ROWS):
                with suppress(BadRow):
                    if images_of(read_conversation(source.reader(raw)).prompt):
                        raise UserError(f"{raw.place} has an image. {refusal}")
        return replace(self, processor=replace(self.processor, image_refusal=refusal))

    def constrained(self, **fields: Any) -> "BatchInference":
        """Raises if the constraint cannot be enforced. An empty field is left out."""
        constraint = {name: value for name, value in fields.items() if value}
        try:
            self.processor.requests([0], Sampling.model_validate(constraint))
        except pydantic.ValidationError as error:
            raise UserError(describe_invalid(error.errors())[1]) from None
        return replace(self, constraint=constraint)

    @property
    def models(self) -> list[ModelSource]:
        return [self.model]

    def items(self) -> Iterator[Any]:
        """Yields (index over all rows, source index, row)."""
        total = len(self.only) if self.only else -1
        rows = (
            (number, row)
            for number, source in enumerate(self.sources)
            for at, row in enumerate(source.rows())
            if not self.only or (number, at) in self.only
        )
        for index, row in enumerate(rows):
            yield index, *row
            if index + 1 == total:  # the rest may be a stream without end
                return

    def start(self, hardware: Hardware) -> BatchWorker:
        sampler = load_sampler(self.model, self.config.sampler, hardware)
        return lambda items: self.generate(items, sampler)[0]

    def generate(
        self, items: Sequence[Any], sampler: LocalSampler
    ) -> tuple[list[Record], list[tuple[RowRequest, Sample]]]:
        """Returns a record for each item, and the request and sample of those that succeeded."""
        records, prepared = self.prepare(items)
        samples = join_deltas(sampler.stream([each.request for each in prepared])).values()
        for each, sample in zip(prepared, samples, strict=True):
            each.record.update(_output_fields(sample, each.reader))
        return records, [pair for pair in zip(prepared, samples, strict=True) if not pair[1].error]

    def prepare(self, items: Sequence[Any]) -> tuple[list[Record], list[RowRequest]]:
        """Returns a record for each item, and a request for those that can be rendered."""
        records, prepared = [], []
        for index, source, fields in items:
            raw = RawRow(*fields)
            records.append(record := {"row": raw.place})
            try:
                prepared.append(self._prepare_row(raw, self.sources[source], index, record))
            except BadRow as error:
                record["error"] = f"{error.reason}: {error.detail}"
            except UserError as error:
                record["error"] = str(error)
        return records, prepared

    def _prepare_row(self, raw: RawRow, source: Source, index: int, record: Record) -> RowRequest:
        row = source.reader(raw)
        record["input"] = without_inline_images(row.cells)
        conversation = read_conversation(row)
        sampling = Sampling.model_validate({"seed": self.seed << 31 | index} | self.constraint)
        if conversation.answers:
            record["label"] = conversation.answers[0]["content"]
            if calls := conversation.answers[0].get("tool_calls"):
                record["label_tool_calls"] = calls
        if unread := self.processor.template.describe_unread(conversation.template_kwargs):
            record["warning"] = f"`chat_template_kwargs` not read: {unread}"
        if conversation.text is not None:
            ids = self.processor.template.encode(conversation.text, is_plain=True)
            (request,), reader = self.processor.requests(ids, sampling, continues_text=True), None
        else:
            (request,), new_reader, *_ = self.processor.process(conversation, sampling)
            reader = new_reader()
        messages = conversation.prompt or [{"role": "user", "content": conversation.text}]
        groups = [Group(request.prompt, [])]
        context = messages, conversation.tools, row.extras, conversation.template_kwargs
        example = Example(groups, *context, raw.place, source.name)
        return RowRequest(record, example, request, reader)


def prepare_infer(config: InferConfig) -> tuple[BatchInference, Path]:
    """Validates `infer`'s config. Returns the job, and the file to write."""
    output = user_path(config.infer.output_file)
    sources = find_plain_sources(config.data, config.model)
    if output.is_dir() or (os.path.lexists(output) and not config.infer.overwrite_output_file):
        raise UserError(f"{output} exists. Name another file, or set `overwrite_output_file`.")
    read = (Path(part.path) for s in sources for part in s.parts if isinstance(part, DataFile))
    if output.exists() and any(path.exists() and output.samefile(path) for path in read):
        raise UserError(f"{output} is the data that is read. Name another `output_file`.")
    job = BatchInference.build(config, sources, config.infer.seed).constrained(
        response_format=config.infer.response_format,
        structured_outputs=config.infer.structured_outputs,
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {output}: {error.strerror}.") from None
    return job, output


def _output_fields(sample: Sample, reader: ReplyReader | None) -> Record:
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
