"""Resolving each name in `dataset` and `eval_dataset` to files, a hub dataset or an object."""

import difflib
import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from glob import has_magic
from itertools import islice

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.model import HubSettings
from raytune_llm.config.objects import is_object
from raytune_llm.config.paths import user_folder, user_path
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.rows.columns import Columns, no_such_column, plain_name, read_mapping
from raytune_llm.data.rows.row import Row
from raytune_llm.data.sources.blank import blank_source
from raytune_llm.data.sources.files import DataFile, format_of
from raytune_llm.data.sources.hub import HubDataset
from raytune_llm.data.sources.objects import has_splits, object_file
from raytune_llm.data.sources.paths import find_files
from raytune_llm.data.sources.registry import Entry, Registry
from raytune_llm.data.sources.source import Part, Source
from raytune_llm.errors import BadRow, UserError, without_secrets
from raytune_llm.hub.repo import Hub, default_hub, find_token

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[^:]+))?")
_EVAL_SPLITS = ("validation", "test", "train")
_ROWS_TO_SEARCH = 1000


def find_sources(config: TrainConfig) -> dict[str, list[Source]]:
    """The run's datasets, by split. `train` is always there, and empty if `dataset` is not read."""
    data, evaluation = config.data, config.evaluation
    registry = Registry(user_path(data.dataset_dir))
    finder = partial(_Finder, data, config.model, data.streaming, registry)
    train = finder(data.split, ("train",), config.order.num_samples)
    is_read = evaluation.do_train or evaluation.val_size
    sources = {"train": [train.source(name) for name in data.dataset if is_read]}
    if config.trains_without_dataset:
        sources["train"] = [blank_source()]
    if evaluation.eval_dataset:
        held = finder(evaluation.eval_split, _EVAL_SPLITS)
        sources["eval"] = [held.source(name) for name in evaluation.eval_dataset]
    _report_unused(config, sources)
    return sources


def find_plain_sources(
    data: SourceSettings, hubs: HubSettings, splits: tuple[str, ...] = ("train",)
) -> list[Source]:
    """The datasets of a command that does not train, such as `infer`."""
    finder = _Finder(data, hubs, False, Registry(user_path(data.dataset_dir)), data.split, splits)
    sources = list(map(finder.source, data.dataset))
    _require_columns(data, sources)
    return sources


def _require_columns(data: SourceSettings, sources: list[Source]) -> None:
    """Checks the names in `columns`, or a default column would stand in for a misspelt one."""
    if not (missing := {f: column for f, column in read_mapping(data.columns).items() if column}):
        return
    found: set[str] = set()
    for source in sources:
        for raw in islice(source.rows(), _ROWS_TO_SEARCH):
            with suppress(BadRow):
                found.update(map(plain_name, Row(raw.text, source.columns).names))
            if not (missing := {f: column for f, column in missing.items() if column not in found}):
                return
    if found:
        field, column = next(iter(missing.items()))
        raise no_such_column(f"`columns.{field}`", column, found)


@dataclass(frozen=True)
class _Finder:
    data: SourceSettings
    hubs: HubSettings
    streams: bool
    registry: Registry
    split: str | None
    default_splits: tuple[str, ...]
    draw: int | None = None

    def source(self, name: str) -> Source:
        if name in self.registry.names:
            try:
                source = self._registered(name)
            except UserError as error:
                raise UserError(f"`{name}` in {self.registry.path}: {error}") from None
        else:
            source = Source(without_secrets(name), self._unregistered(name), Columns())
        draw = self.draw or source.draw
        if draw and self.streams:
            raise UserError(f"`{name}` has `num_samples`, which cannot be drawn under `streaming`.")
        columns = source.columns.renamed(self.data.columns)
        return replace(
            source,
            columns=columns,
            limit=self.data.max_samples,
            draw=draw,
            media_dir=self._media_dir(source),
            image_hosts=self.data.image_hosts,
        )

    def _media_dir(self, source: Source) -> str | None:
        if self.data.media_dir:
            return user_folder(self.data.media_dir)
        has_files = all(isinstance(part, DataFile) for part in source.parts)
        return None if has_files else str(self.registry.folder)

    def _unregistered(self, name: str) -> tuple[Part, ...]:
        splits = (self.split,) if self.split else self.default_splits
        if is_object(name):
            columns = Columns().renamed(self.data.columns)
            return (object_file(name, splits, columns, self.data.max_samples),)
        places = [name] if "://" in name else [name, str(self.registry.folder / name)]
        for place in places:
            if files := find_files(place, splits):
                return files
        match = _HUB_ID.fullmatch(name)
        is_path = format_of(name) or user_path(name).parent.is_dir()
        if match and (match["hub"] or not is_path):
            hub: Hub = {"hf": "hf", "ms": "ms", None: default_hub()}[match["hub"]]
            return (self._on_hub(hub, match["id"], match["subset"], splits),)
        raise self._missing(name)

    def _on_hub(
        self, hub: Hub, id: str, subset: str | None, splits: tuple[str, ...], folder: str = ""
    ) -> HubDataset:
        subset, token = subset or self.data.subset, find_token(hub, self.hubs)
        return HubDataset(hub, id, subset, splits, folder or None, self.streams, token)

    def _missing(self, name: str) -> UserError:
        shown = name if "://" in name else user_path(name)
        if has_magic(name.partition("?")[0] if "://" in name else name):
            return UserError(f"No data file matches {shown}. Check the pattern.")
        close = difflib.get_close_matches(name, self.registry.names, n=1)
        return UserError(
            f"There is no data file {shown}, and no such name in {self.registry.path}. "
            + (f"Did you mean `{close[0]}`?" if close else "Check the path, or `dataset_dir`.")
        )

    def _registered(self, name: str) -> Source:
        entry = self.registry.entry(name)
        return Source(
            name, self._parts(entry), entry.named_columns(), draw=entry.num_samples or None
        )

    def _parts(self, entry: Entry) -> tuple[Part, ...]:
        split = entry.split or self.split
        ids: dict[Hub, str] = {"hf": entry.hf_hub_url, "ms": entry.ms_hub_url}
        for hub in (default_hub(), *ids):
            if ids[hub]:
                splits = (split or "train",)
                return (self._on_hub(hub, ids[hub], entry.subset, splits, entry.folder),)
        if entry.script_url:
            raise UserError("Loading scripts are not run. Save its rows, and give `file_name`.")
        if not (entry.cloud_file_name or entry.file_name):
            raise UserError(
                "It needs `file_name`, `cloud_file_name`, `hf_hub_url` or `ms_hub_url`."
            )
        place = entry.cloud_file_name or str(self.registry.folder / entry.file_name)
        if not (files := find_files(place, (split,) if split else self.default_splits)):
            raise UserError(f"There is no data file {place}.")
        if entry.file_sha1 and len(files) == 1 and _sha1(files[0]) != entry.file_sha1.lower():
            log.warning("%s is not the file that its `file_sha1` was made from.", files[0].path)
        return files


def _sha1(file: DataFile) -> str:
    with file.filesystem.open_input_file(file.path) as content:
        return hashlib.file_digest(content, "sha1").hexdigest()


def _report_unused(config: TrainConfig, sources: dict[str, list[Source]]) -> None:
    def is_divided(name: str) -> bool:
        return has_splits(name) if is_object(name) else not format_of(name)

    def any_part(split: str, or_divided: bool) -> bool:
        return any(
            isinstance(part, HubDataset) or (or_divided and is_divided(source.name))
            for source in sources.get(split, [])
            for part in source.parts
        )

    if config.data.subset and not any(any_part(split, False) for split in sources):
        log.warning("`subset` has no effect, because no dataset is on a hub.")
    given = {
        "train": ("split", config.data.split),
        "eval": ("eval_split", config.evaluation.eval_split),
    }
    for split in sources:
        key, value = given[split]
        if value and not any_part(split, True):
            log.warning("`%s` has no effect, because only folders and hubs have splits.", key)
