"""Confines the UI to two folders: `saves_dir` for runs, and `data_dir` for data."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from raytune_llm.config.commands import UiSettings
from raytune_llm.config.parse import as_choice, as_list
from raytune_llm.config.paths import saves_folder, user_folder, user_path
from raytune_llm.data.sources.files import format_of
from raytune_llm.data.sources.registry import REGISTRY_FILE, Registry
from raytune_llm.errors import UserError
from raytune_llm.evaluation.benchmark import name_and_split
from raytune_llm.storage.location import Location
from raytune_llm.ui.submission import FOLDER_KEYS, Submission

_ROW_KEYS = ("dataset", "eval_dataset", "val_dataset")
_DATA_KEYS = (*_ROW_KEYS, "dataset_dir", "media_dir", "task", "task_dir")
_TEXT_KEYS = ("template", "system")  # each may name a file, whose text a preview would show
_MAX_SUGGESTIONS = 500


@dataclass(frozen=True)
class AllowedFolders:
    saves: Location
    data: Path

    @classmethod
    def of(cls, settings: UiSettings) -> "AllowedFolders":
        return cls(Location.of(settings.saves_dir or saves_folder()), user_path(settings.data_dir))

    def display_name(self, name: str) -> str:
        """A run's path relative to `saves_dir`, as dropdowns show it."""
        return name.removeprefix(f"{self.saves}/")

    def datasets(self) -> list[str]:
        files = (str(path.relative_to(self.data)) for path in self.data.rglob("*"))
        found = filter(lambda name: format_of(name) and name != REGISTRY_FILE, files)
        names = sorted(islice(found, _MAX_SUGGESTIONS))
        with suppress(UserError):  # a preview says what is wrong with the registry
            return Registry(self.data).names + names
        return names

    def resolve(self, submission: Submission) -> Submission:
        """Fills in the data and output folders, and refuses paths outside the allowed ones."""
        keys, key = dict(submission.keys), FOLDER_KEYS[submission.command]
        if any(name in keys for name in _ROW_KEYS):
            keys.setdefault("dataset_dir", str(self.data))
        if "task" in keys and self._has_task(str(keys["task"])):
            keys.setdefault("task_dir", str(self.data))
        if key not in keys and "output_dir" in keys:  # as other tools spell it
            keys[key] = keys.pop("output_dir")
        self.refuse_outside_files(keys)
        self.refuse_outside_files(replace(submission, keys=keys).canonical_keys())

        kind = (
            submission.command == "train" and as_choice("stage", keys.get("stage"))
        ) or submission.command
        given = str(keys.get(key) or f"{kind}-{datetime.now():%Y%m%d-%H%M%S}")
        folder = Location.of(given)
        if not ("://" in given or given.startswith(("/", "~")) or self.saves.holds(folder)):
            folder = self.saves / given
        if submission.command != "export" and (
            folder.holds(self.saves) or not self.saves.holds(folder)
        ):
            raise UserError(f"`{key}` must be a folder in {self.saves}, which `saves_dir` sets.")
        return replace(submission, keys=keys | {key: folder.name})

    def refuse_outside_files(self, keys: dict[str, Any]) -> None:
        bases = [".", *(str(keys[key]) for key in ("dataset_dir", "task_dir") if key in keys)]
        for key, name in _named_files(keys):
            is_file_uri = name.lower().startswith("file://")
            name = user_folder(name) if is_file_uri else os.path.expanduser(name)  # noqa: PTH111
            for path in (user_path(base) / name for base in bases if "://" not in name):
                matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207
                if not self._holds(path) and (path.exists() or next(matches, None)):
                    raise UserError(
                        f"`{key}` names {path}, and the UI reads only from {self.data} and "
                        f"{self.saves}. Move it there, or start the UI with another `data_dir`."
                    )

    def _has_task(self, task: str) -> bool:
        name, _ = name_and_split(task)
        return any((self.data / each).exists() for each in (task, name, f"{name}.zip"))

    def _holds(self, path: Path) -> bool:
        return any(root.holds(Location(str(path))) for root in (self.saves, Location.of(self.data)))


def _named_files(value: Any, under: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each (key, path) that may name a file, at any depth: a sweep's space has them too."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _named_files(each, (*under, *key.split(".")))
    elif isinstance(value, list):
        for each in value:
            yield from _named_files(each, under)
    elif isinstance(value, str):
        for name in (value, *as_list(value)):
            is_file = name.lower().endswith((".txt", ".jinja"))
            yield from (
                (k, name) for k in under if k in _DATA_KEYS or (k in _TEXT_KEYS and is_file)
            )
