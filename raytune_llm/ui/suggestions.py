"""What a form's dropdowns offer: data, runs, their checkpoints, and known or downloaded models."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from raytune_llm.config.model import WHOLE_MODEL_TUNERS
from raytune_llm.config.zero import PRESETS
from raytune_llm.errors import UserError
from raytune_llm.evaluation.benchmark_files import HUB_IDS
from raytune_llm.hub.repo import catalogue, default_hub, look_up
from raytune_llm.training.run_folder import CHECKPOINT, Record, RunFolder, is_complete
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.page import translate
from raytune_llm.ui.runs import find_runs, reading_runs, trained_models


class Suggestions:
    """The folders at one moment: each is read once, when it is first needed."""

    def __init__(self, folders: AllowedFolders) -> None:
        self._folders = folders

    def of(self, key: str, model: Any) -> list[str] | None:
        """The values to offer for an option. None if its field is not such a dropdown."""
        match key:
            case "dataset" | "eval_dataset":
                return self._datasets
            case "task":
                return [*HUB_IDS, *self._datasets]
            case "deepspeed":
                return list(PRESETS)
            case "adapter_name_or_path":
                return [
                    name
                    for name, run in self._trained.items()
                    if model in (run["base_model"], run["config"]["model_name_or_path"])
                    and run["config"]["finetuning_type"] not in WHOLE_MODEL_TUNERS
                ]
            case "reward_model":
                return [k for k, run in self._trained.items() if run["config"]["stage"] == "rm"]
        return None

    def models(self, lang: str) -> list[tuple[str, str]]:
        """Each model's label and name."""
        return [
            *((self._folders.display_name(name), name) for name in self._trained),
            *((translate("{} (downloaded)", lang).format(id), id) for id in downloaded_models()),
            *((entry.name, entry.name) for entry in catalogue()),
        ]

    @cached_property
    def _datasets(self) -> list[str]:
        return self._folders.datasets()

    @cached_property
    def _trained(self) -> dict[str, Record]:
        """The run.json of each finished run, and of each checkpoint of any run, by its folder."""
        found = trained_models(self._folders.saves)
        for run in find_runs(self._folders.saves, ()).values():
            with suppress(UserError), reading_runs():  # such as a run of a later version
                stored = RunFolder(run.folder).stored_run()
                matches = filter(None, map(CHECKPOINT.fullmatch, run.folder.names()))
                for match in sorted(matches, key=lambda each: -int(each[1])):
                    if stored and stored["config"] and is_complete(run.folder / match[0]):
                        found[(run.folder / match[0]).name] = stored
        return found


def downloaded_models() -> list[str]:
    """The ids of the models whose weights are in Hugging Face's cache.

    `scan_cache_dir` would read the size of every file, each time a form is drawn.
    """
    if default_hub() != "hf":
        return []
    return sorted(
        repo.name.removeprefix("models--").replace("--", "/")
        for repo in Path(constants.HF_HUB_CACHE).glob("models--*")
        if any(any(repo.glob(f"snapshots/*/*model*.{end}")) for end in ("safetensors", "bin"))
    )


def model_and_template(name: str) -> tuple[str, str]:
    """What the picker puts into the form for one of `Suggestions.models`."""
    if not (entry := look_up(name)):
        return name, ""
    return getattr(entry, default_hub()) or entry.hf, entry.template
