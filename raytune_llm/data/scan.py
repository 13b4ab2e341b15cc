"""The pass over the data that comes before any weights load, in `check` and in training."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import pyarrow as pa

from raytune_llm.config.preference import KtoSettings
from raytune_llm.config.stages import KtoConfig
from raytune_llm.config.train_config import PROMPTS, TrainConfig
from raytune_llm.console import printable
from raytune_llm.data.cache import Cached, Encode
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.counts import RowCounts, layouts
from raytune_llm.data.encode import Encoder
from raytune_llm.data.groups import Completion, Example
from raytune_llm.data.rows.columns import no_such_column, plain_name, read_mapping
from raytune_llm.data.sources.source import Source
from raytune_llm.data.stream import DatasetMix, HeldOutBy
from raytune_llm.data.tables import OUTLINE, example_at
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

_SAMPLES = 3
_MOST_SPECIMENS = 256

# Is handed each table, with its split and the number of its dataset in that.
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
    outlines: dict[str, list[list[pa.Table]]] = field(default_factory=dict)
    samples: dict[str, Example] = field(default_factory=dict)  # by place
    probe_rows: dict[tuple[str, ...], Example] = field(default_factory=dict)
    _columns: set[str] = field(default_factory=set)

    def take(self, encoder: Encoder, encode: Encode, keep: TableSink) -> "DataScan":
        if folder := self.config.data.tokenized_path:
            encode = Cached(encode, folder, self.config.data.overwrite_cache)
        for split, sources in self.sources.items():
            self.counts[split], self.outlines[split] = RowCounts(), []
            for number, source in enumerate(sources):
                self._read(split, number, encode(source, encoder), keep)
        for name, column in read_mapping(self.config.data.columns).items():
            if column and column not in self._columns:
                raise no_such_column(f"`columns.{name}`", column, self._columns)
        if isinstance(self.config, KtoConfig) and self.sources["train"]:
            _warn_of_imbalance(self.config.kto, self.counts["train"].labels)
        return self

    @property
    def main_split(self) -> str:
        """A run that only evaluates has no training rows."""
        return "train" if self.sources["train"] else "eval"

    @cached_property
    def mix(self) -> DatasetMix:
        """The run's rows, without their tokens."""
        tables = {split: [each.copy for each in found] for split, found in self.outlines.items()}
        draws = [source.draw for source in self.sources["train"]]
        return DatasetMix(self.config, tables, draws, self.held_out_by)

    def describe_mix(self) -> str | None:
        """What drawing and mixing make of the kept rows, if they change anything."""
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
        """The evaluated rows whose tokens are also trained."""
        evaluated = [row.fingerprint for row in self.mix.evaluated]
        unseen = set(evaluated)
        if unseen:
            unseen.difference_update(row.fingerprint for row in self.mix.train())
        return sum(fingerprint not in unseen for fingerprint in evaluated)

    def _read(self, split: str, number: int, tables: Iterable[pa.Table], keep: TableSink) -> None:
        own, outline, columns = RowCounts(), [], set()
        for table in tables:
            own.add(table)
            self.counts[split].add(table)
            outline.append(table.select(OUTLINE))
            columns |= {plain_name(name) for (_, names, _), _ in layouts(table) for name in names}
            if split == self.main_split:
                self._sample(table)
            if self.config.row_kind in PROMPTS:
                self._find_specimens(table, self.sources[split][number].name)
            keep(split, number, table)
        self.outlines[split].append(outline)
        self._columns |= columns

        source, given = self.sources[split][number], read_mapping(self.config.data.columns)
        for name, column in source.columns.names:
            # `columns` is for all the datasets, so one that is usable may lack such a column.
            if column and columns and column not in columns and not (name in given and own.kept):
                key = f"`columns.{name}`" + f" of {source.name}" * (name not in given)
                raise no_such_column(key, column, columns)
        if not own.kept:
            raise UserError(f"{source.name} has no usable row: {own.describe()}")

    def _find_specimens(self, table: pa.Table, dataset: str) -> None:
        """A row for each set of columns in each dataset, and for each tag of a teacher server."""
        teacher, row_layouts = self.config.teacher, table["layout"].to_pylist()
        is_routed = len(teacher.routes) > 1
        for index in table["sizes"].is_valid().to_numpy().nonzero()[0].tolist():
            tag = example_at(table, index).columns.get(teacher.teacher_tag_key) if is_routed else ""
            kind = dataset, row_layouts[index], str(tag)
            if kind not in self.probe_rows and len(self.probe_rows) < _MOST_SPECIMENS:
                self.probe_rows[kind] = example_at(table, index, dataset=dataset)

    def _sample(self, table: pa.Table) -> None:
        for index in range(len(table)):
            if len(self.samples) == _SAMPLES:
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
    """A stretch of more than `most` characters loses its middle."""

    def stretch(ids: list[int]) -> str:
        text = template.tokenizer.decode(ids, skip_special_tokens=False)
        if len(text) > most:
            text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
        return printable(text)

    def marked(completion: Completion) -> str:
        tokens = zip(map(bool, completion.weights), completion.ids, strict=True)
        runs = ((on, stretch([id for _, id in run])) for on, run in groupby(tokens, itemgetter(0)))
        return "".join(text.join(marks) if is_trained else text for is_trained, text in runs)

    return "\n-- and, as a sequence of its own --\n".join(
        stretch(group.prompt) + "\n-- or --\n".join(map(marked, group.completions))
        for group in example.groups
    )
