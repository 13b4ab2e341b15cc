"""Finds and loads the lm-eval tasks that `task` names, with their datasets."""

import difflib
import logging
import os
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lm_eval import evaluate
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from raytune_llm.config.benchmark import EvalConfig, HarnessSettings
from raytune_llm.config.paths import user_path, user_text
from raytune_llm.config.task_names import HARNESS_PREFIX, harness_path, task_names
from raytune_llm.errors import UserError, first_line, some_of

log = logging.getLogger(__name__)

_CODE_EVAL = "HF_ALLOW_CODE_EVAL"  # what the metric of HumanEval and MBPP asks for
# SCORE's maths lacks `unsafe_code`, though sympy's `parse_expr` passes its answers to `eval`.
_UNMARKED_UNSAFE = re.compile(r"(prompt|non_greedy)_robustness_math_")


@dataclass(frozen=True)
class Suite:
    """Tasks that are loaded once, and then ask every model the same questions."""

    loaded: Any  # lm-eval's TaskDict
    config: EvalConfig
    random_state: tuple[Any, Any]  # of `random` and numpy after loading; some tasks draw from it

    @property
    def tasks(self) -> dict[str, Any]:
        return self.loaded["tasks"]

    def evaluate(self, model: LM) -> Any:
        """lm-eval's results, with each question's sample."""
        settings = self.config.harness
        for task in self.tasks.values():
            task.set_fewshot_seed(settings.fewshot_random_seed)
        with _task_globals(settings):
            random.setstate(self.random_state[0])
            np.random.set_state(self.random_state[1])
            return evaluate(
                model,
                self.loaded,
                limit=self.config.data.max_samples,
                bootstrap_iters=0,  # it would fork a process for each core, beside Ray
                system_instruction=settings.system_instruction,
                apply_chat_template=settings.apply_chat_template,
                fewshot_as_multiturn=settings.apply_chat_template and settings.fewshot_as_multiturn,
                confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            )


def load_suite(config: EvalConfig) -> Suite:
    manager, specs = _find(config)
    with _task_globals(config.harness):
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        for spec in specs:
            own = _load(manager, spec, config.harness)
            if twice := loaded["tasks"].keys() & own["tasks"].keys():
                raise UserError(f"`task` has {some_of(twice)} twice, once through {spec}.")
            for kind, found in loaded.items():
                found.update(own[kind])
        state = random.getstate(), np.random.get_state()
    for name, task in loaded["tasks"].items():
        _configure(name, task, config)
    return Suite(loaded, config, state)


def _find(config: EvalConfig) -> tuple[TaskManager, list[str]]:
    """A manager that knows the tasks, and for each its name or its file."""
    task_dir = config.benchmark.task_dir
    if task_dir and not user_path(task_dir).is_dir():
        raise UserError(f"`task_dir` is {user_path(task_dir)}, which is not a folder.")
    folders, files, names = [user_path(task_dir)] if task_dir else [], [], []
    for name in task_names(str(config.benchmark.task)):
        if not (path := harness_path(name, task_dir)):
            names.append(name.removeprefix(HARNESS_PREFIX))
        elif path.is_dir():
            folders.append(path)
            names += _outermost(path)
        elif group := _group_in(path):
            folders.append(path.parent)
            names.append(group)
        else:
            files.append(str(path))
    # Tasks that write their own questions, such as RULER, read the tokenizer's name here.
    keys: dict[str, Any] = {"metadata": {"pretrained": config.model.model_name_or_path}}
    keys["include_path"] = list(dict.fromkeys(folders))
    manager = TaskManager(include_defaults=False, **keys)
    if _with_members(manager, names) - set(manager.all_tasks):
        log.info("Reading the list of lm-eval's tasks.")  # thousands of files
        manager = TaskManager(**keys)
    specs = []
    for name in names:
        if not (matches := manager.match_tasks([name])):
            nearest = difflib.get_close_matches(name, [*manager.all_tasks, "ceval"], cutoff=0.5)
            advice = f" The nearest: {', '.join(nearest)}." if nearest else ""
            raise UserError(f"There is no task {name}, on disk or in lm-eval.{advice}")
        specs += matches
    return manager, list(dict.fromkeys(specs + files))


def _group_in(file: Path) -> str | None:
    try:
        keys = yaml.load(user_text(file, "task"), yaml.BaseLoader)  # which runs no `!function`
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {first_line(error)}.") from None
    return keys.get("group") if isinstance(keys, dict) else None


def _outermost(folder: Path) -> list[str]:
    """The folder's groups and tasks, without those that one of its groups holds."""
    local = TaskManager(include_path=folder, include_defaults=False)
    held = {each for group in local.all_groups for each in _with_members(local, [group]) - {group}}
    if not (found := [name for name in local.all_groups + local.all_subtasks if name not in held]):
        raise UserError(f"{folder} has no valid lm-eval task. Give a file of it to see its fault.")
    return found


def _with_members(manager: TaskManager, names: list[Any]) -> set[str]:
    """The names, and those of all that their groups and tags hold."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        match waiting.pop():
            case {"task": list(members)}:
                waiting += members
            case {"group": name} | {"task": name}:
                waiting.append(name)
            case str(name) if name not in found:
                found.add(name)
                if name in manager.all_groups:
                    waiting.append({"task": (manager.task_index[name].cfg or {}).get("task")})
                elif name in manager.all_tags:
                    waiting += manager.task_index[name].tags
    return found


def _load(manager: TaskManager, spec: str, settings: HarnessSettings) -> Any:
    # Before loading too, since that imports the task's code and downloads its dataset.
    for name in sorted(_with_members(manager, [spec]) & manager.task_index.keys()):
        if (manager.task_index[name].cfg or {}).get("unsafe_code") or _UNMARKED_UNSAFE.match(name):
            _require_consent(name, settings)
    try:
        return manager.load([spec])
    except ModuleNotFoundError as error:
        raise UserError(
            f"The task {spec} needs a package that is not installed: {first_line(error)}\n"
            "lm-eval has extras for its tasks, such as: pip install 'lm-eval[ifeval,math]'"
        ) from None
    except Exception as error:  # a task is a program, and `datasets` raises many kinds
        if _CODE_EVAL in str(error):
            _require_consent(spec, settings)
        raise UserError(
            f"Cannot load the task {spec}, or its dataset. {type(error).__name__}: "
            f"{first_line(error)}\nTo read the data from disk, copy the task's YAML file and "
            "change its `dataset_path`."
        ) from None


def _configure(name: str, task: Any, config: EvalConfig) -> None:
    if getattr(task, "UNSAFE_CODE", False) or _UNMARKED_UNSAFE.match(name):
        _require_consent(name, config.harness)
    if getattr(task, "MULTIMODAL", False):
        raise UserError(f"The task {name} has images or audio, and `task` asks only with text.")
    asked, own = config.benchmark.n_shot, task.get_config("num_fewshot")
    if asked and own == 0:
        log.warning("%s is always zero-shot, so `n_shot` has no effect on it.", name)
    task.set_config("num_fewshot", (own or 0) if asked is None or own == 0 else asked)


def _require_consent(name: str, settings: HarnessSettings) -> None:
    if not settings.confirm_run_unsafe_code:
        raise UserError(
            f"The task {name} runs code that the model wrote, on this machine and with no sandbox. "
            "To allow that, set `confirm_run_unsafe_code: true`."
        )


@contextmanager
def _task_globals(settings: HarnessSettings) -> Iterator[None]:
    """Sets the consent to run code, and afterwards restores it and the caller's random state."""
    python, numpy = random.getstate(), np.random.get_state()
    consent = os.environ.get(_CODE_EVAL)
    os.environ[_CODE_EVAL] = str(int(settings.confirm_run_unsafe_code))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        os.environ.pop(_CODE_EVAL, None)
        os.environ.update({} if consent is None else {_CODE_EVAL: consent})
