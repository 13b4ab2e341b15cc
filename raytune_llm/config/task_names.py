"""What `task` names: one multiple-choice benchmark of ours, or tasks of lm-eval's."""

import re
from pathlib import Path

from raytune_llm.config.paths import user_path
from raytune_llm.errors import UserError

HARNESS_PREFIX = "lm_eval:"

_BUILT_IN = re.compile(r"(mmlu|ceval|cmmlu)(_(dev|train|val|validation|test)?)?", re.IGNORECASE)
_YAML = (".yaml", ".yml")
_FILE_NAME = re.compile(r".*/.*|.*\.[a-z][a-z0-9]{1,6}", re.IGNORECASE)
_SPLITS = ("dev", "val", "validation", "test")


def task_names(task: str) -> list[str]:
    return [name.strip() for name in task.split(",") if name.strip()]


def is_for_harness(task: str, task_dir: str | None) -> bool:
    """Whether lm-eval runs it. A benchmark or a file of questions wins over lm-eval's name."""
    names = task_names(task)
    if not names or ((place := _on_disk(task, task_dir)) and not _holds_tasks(place)):
        return False
    ours = [name for name in names if _is_ours(name, task_dir)]
    if ours and len(names) > 1:
        raise UserError(
            f"Only lm-eval's tasks can be listed in `task`. Run {ours[0]} alone or, for lm-eval's "
            f"task of that name, write {HARNESS_PREFIX}{ours[0]}."
        )
    return not ours


def harness_path(name: str, task_dir: str | None) -> Path | None:
    """The YAML file, or the folder of such files, that a name stands for."""
    if name.startswith(HARNESS_PREFIX):
        return None
    if (place := _on_disk(name, task_dir)) and _holds_tasks(place):
        return place
    return user_path(name) if name.endswith(_YAML) else None


def _is_ours(name: str, task_dir: str | None) -> bool:
    if _BUILT_IN.fullmatch(name):
        return True
    if name.startswith(HARNESS_PREFIX) or harness_path(name, task_dir):
        return False
    return bool(_on_disk(name, task_dir) or _FILE_NAME.fullmatch(name))


def _on_disk(name: str, task_dir: str | None) -> Path | None:
    """A folder with neither questions nor tasks, such as a dataset's, hides no lm-eval name."""
    root = user_path(task_dir or "evaluation")
    for place in (user_path(name), root / name, root / f"{name}.zip"):
        if place.is_file() or (place.is_dir() and (_holds_questions(place) or _holds_tasks(place))):
            return place
    return None


def _holds_questions(folder: Path) -> bool:
    splits = (each for each in folder.rglob("*/") if each.name in _SPLITS)
    return any(folder.glob("*.zip")) or any(splits)


def _holds_tasks(place: Path) -> bool:
    """Questions beside a YAML file are that task's data only if the file is an lm-eval task."""
    if not place.is_dir():
        return place.suffix in _YAML
    texts = (each.read_bytes() for each in place.rglob("*.yaml") if each.is_file())
    return any(re.search(rb"^(dataset_path|include|group|class):", text, re.M) for text in texts)
