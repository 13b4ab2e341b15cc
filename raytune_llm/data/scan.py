"""The scan of the data that precedes loading any weights, in `check` and in training.

It encodes every row, counts them, checks the named columns, and picks a few rows to show.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from raytune_llm.config.preference import KtoSettings
from raytune_llm.config.stages import KtoConfig
from raytune_llm.config.train_config import PROMPTS, TrainConfig
from raytune_llm.console import printable
from raytune_llm.data.cache import Encode, TokenCache
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.counts import RowCounts, layouts
from raytune_llm.data.encode import Encoder
from raytune_llm.data.groups import Completion, Example
from raytune_llm.data.images.tokens import text_with_images
from raytune_llm.data.rows.columns import no_such_column, plain_name, read_mapping
from raytune_llm.data.sources.source import Source
from raytune_llm.data.stream import DatasetMix, HeldOutBy
from raytune_llm.data.tables import METADATA, example_at
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 3
_MAX_PROBE_ROWS = 256

# Receives each encoded table, with its split and the index of its dataset in that split.
TableSink = Callable[[str, int, pa.Table], None]


Marks = tuple[str, str]
BRACKETS: Marks = ("[[", "]]")
COLOUR: Marks = ("\x1b[4;32m", "\x1b[0m")  # underlined too, so that a trained space shows


@dataclass
class DataScan:
    config: TrainConfig
    sources: Mapping[str, Sequence[Source]]
    held_out_by: HeldOutBy = "tokens"
    counts: dict[str, RowCounts] = field(default_factory=dict)
    metadata: dict[str, list[list[pa.Table]]] = field(default_factory=dict)
    samples: dict[str, Example] = field(default_factory=dict)  # the first rows, by file and line
    probe_rows: dict[tuple[str, ...], Example] = field(default_factory=dict)
    _columns: set[str] = field(default_factory=set)

    def take(self, encoder: Encoder, encode: Encode, sink: TableSink) -> "DataScan":
        """Runs the scan, and hands each encoded table to `sink`."""
        if folder := self.config.data.tokenized_path:
            encode = TokenCache(encode, folder, self.config.data.overwrite_cache)
        for split, sources in self.sources.items():
            self.counts[split], self.metadata[split] = RowCounts(), []
            for number, source in enumerate(sources):
                self._read(split, number, encode(source, encoder), sink)
        for name, column in read_mapping(self.config.data.columns).items():
            if column and column not in self._columns:
                raise no_such_column(f"`columns.{name}`", column, self._columns)
        if isinstance(self.config, KtoConfig) and self.sources["train"]:
            _warn_of_imbalance(self.config.kto, self.counts["train"].labels)
        return self

    @property
    def main_split(self) -> str:
        """`train`, or `eval` in a run that only evaluates."""
        return "train" if self.sources["train"] else "eval"

    @cached_property
    def mix(self) -> DatasetMix:
        """The run's mix of rows, without their tokens. It is enough for counting steps."""
        tables = {split: [each.copy for each in found] for split, found in self.metadata.items()}
        draws = [source.draw for source in self.sources["train"]]
        return DatasetMix(self.config, tables, draws, self.held_out_by)

    def describe_mix(self) -> str | None:
        """How sampling, mixing and holding out change the kept rows. None if they do not."""
        held, times = self.mix.held_out, Counter(r.identity for r in self.mix.train())
        copies, kept = self.mix.count_held_copies(), self.counts["train"].kept
        changes = {
            "held out": len(held),
            "left out as copies of held-out rows": copies,
            "left out by drawing or mixing": kept - len(held) - copies - len(times),
            "repeated": sum(count > 1 for count in times.values()),
        }
        found = ", ".join(f"{count:,} {change}" for change, count in changes.items() if count)
        return f"An epoch has {times.total():,} rows: {found}." if found else None

    def count_shared(self) -> int:
        """The number of evaluation rows whose tokens are also in a training row."""
        evaluated = [row.fingerprint for row in self.mix.evaluated]
        unseen = set(evaluated)
        if unseen:
            unseen.difference_update(row.fingerprint for row in self.mix.train())
        return sum(fingerprint not in unseen for fingerprint in evaluated)

    def _read(self, split: str, number: int, tables: Iterable[pa.Table], sink: TableSink) -> None:
        own, metadata, columns = RowCounts(), [], set()
        for table in tables:
            own.add(table)
            self.counts[split].add(table)
            # A copy, since a view would pin the whole table in Ray's object store.
            metadata.append(table.select(METADATA).take(np.arange(len(table))))
            columns |= {plain_name(name) for (_, names, _), _ in layouts(table) for name in names}
            if split == self.main_split:
                self._sample(table)
            if self.config.row_kind in PROMPTS:
                self._find_probe_rows(table, self.sources[split][number].name)
            sink(split, number, table)
        self.metadata[split].append(metadata)
        self._columns |= columns

        source, given = self.sources[split][number], read_mapping(self.config.data.columns)
        for name, column in source.columns.names:
            # `columns` is for all the datasets, so one that is usable may lack such a column.
            if column and columns and column not in columns and not (name in given and own.kept):
                key = f"`columns.{name}`" + f" of {source.name}" * (name not in given)
                raise no_such_column(key, column, columns)
        if not own.kept:
            raise UserError(f"{source.name} has no usable row: {own.describe()}")

    def _find_probe_rows(self, table: pa.Table, dataset: str) -> None:
        """Keeps a row for each dataset, set of columns and teacher tag, to try the rewards on."""
        teacher, row_layouts = self.config.teacher, table["layout"].to_pylist()
        is_routed = len(teacher.routes) > 1
        for index in table["sizes"].is_valid().to_numpy().nonzero()[0].tolist():
            tag = example_at(table, index).columns.get(teacher.teacher_tag_key) if is_routed else ""
            kind = dataset, row_layouts[index], str(tag)
            if kind not in self.probe_rows and len(self.probe_rows) < _MAX_PROBE_ROWS:
                self.probe_rows[kind] = example_at(table, index, dataset=dataset)

    def _sample(self, table: pa.Table) -> None:
        for index in range(len(table)):
            if len(self.samples) == _SAMPLE_ROWS:
                return
            if table["sizes"][index].is_valid:
                self.samples[table["place"][index].as_py()] = example_at(table, index)


def _warn_of_imbalance(settings: KtoSettings, labels: Mapping[str, int]) -> None:
    """KTO's paper keeps the weighted ratio of the two classes between 1 and 4/3."""
    good, bad = labels.get("desirable", 0), labels.get("undesirable", 0)
    if not (good and bad):
        log.warning("Every row has the same label, so there is nothing to set it against.")
        return
    even = settings.kto_rejected_weight * bad / good
    if good != bad and not 1 <= round(settings.kto_chosen_weight / even, 2) <= 1.33:
        log.warning(
            "The %d desirable and %d undesirable rows are out of balance. Set `kto_chosen_weight` "
            "between %.3g and %.3g.",
            *(good, bad, even, 1.33 * even),
        )


def show_example(example: Example, template: ChatTemplate, marks: Marks, most: int) -> str:
    """An example as text, with its trained tokens marked.

    A span of more than `most` characters loses its middle.
    """

    def span(ids: list[int]) -> str:
        return text_with_images(ids, text_of)

    def text_of(ids: list[int]) -> str:
        text = template.tokenizer.decode(ids, skip_special_tokens=False)
        if len(text) > most:
            text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
        return printable(text)

    def marked(completion: Completion) -> str:
        tokens = zip(map(bool, completion.weights), completion.ids, strict=True)
        runs = ((on, span([id for _, id in run])) for on, run in groupby(tokens, itemgetter(0)))
        return "".join(text.join(marks) if is_trained else text for is_trained, text in runs)

    return "\n-- and, as a sequence of its own --\n".join(
        span(group.prompt) + "\n-- or --\n".join(map(marked, group.completions))
        for group in example.groups
    )
