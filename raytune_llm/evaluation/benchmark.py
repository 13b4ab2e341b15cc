"""Loads a multiple-choice benchmark: its subjects, their questions and their few-shot examples."""

import difflib
import logging
import random
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pyarrow.fs import LocalFileSystem

from raytune_llm.config.benchmark import EvalConfig, Language
from raytune_llm.config.paths import user_path
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.files import DataFile, format_of
from raytune_llm.data.sources.source import Part
from raytune_llm.errors import UserError, some_of
from raytune_llm.evaluation.benchmark_files import (
    HUB_IDS,
    SubjectInfo,
    known_subjects,
    open_benchmark,
)
from raytune_llm.evaluation.questions import COLUMNS, Question, QuestionRow, read_questions

log = logging.getLogger(__name__)

_SPLITS = {"dev": "dev", "train": "dev", "val": "val", "validation": "val", "test": "test"}
# MMLU's CSV files have no header line.
_MMLU_COLUMNS = replace(COLUMNS, unwritten=("question", "a", "b", "c", "d", "answer"))


@dataclass(frozen=True)
class Subject:
    id: str
    info: SubjectInfo
    questions: list[Question]
    shots: list[Question]


@dataclass(frozen=True)
class Benchmark:
    language: Language
    subjects: list[Subject]
    has_answers: bool


# By subject: its name and category, its questions, and the solved ones that shots are drawn from.
_SubjectRows = dict[str, tuple[SubjectInfo, list[QuestionRow], list[QuestionRow]]]


def name_and_split(task: str) -> tuple[str, str]:
    """Splits LLaMA-Factory's `mmlu_test` form. Without such a suffix, the split is empty."""
    name, _, suffix = task.lower().partition("_")
    return (name, suffix) if name in HUB_IDS and suffix in ("", *_SPLITS) else (task, "")


def load_benchmark(config: EvalConfig) -> Benchmark:
    name, suffix = name_and_split(str(config.benchmark.task))
    asked = config.data.split or suffix or ("val" if name == "ceval" else "test")
    if not (split := _SPLITS.get(asked)):
        raise UserError(f"`split` cannot be {asked!r}. Choose test or validation.")
    if split == "dev" and config.benchmark.shots:
        raise UserError("The shots come from that split. Choose another, or set `n_shot: 0`.")
    read = _read_file(name, config) if format_of(name) else _read_benchmark(name, split, config)

    subjects = [_subject(id, *each, config) for id, each in read.items()]
    rows = [row for _, questions, _ in read.values() for row in questions]
    unanswered = [row.place for row in rows if not row.question.answer]
    if 0 < len(unanswered) < len(rows):
        raise UserError(f"{unanswered[0]} has no answer, and other questions have one. Add it.")
    if unanswered:
        log.warning("These questions have no answers, so the choices are written and not scored.")
    if few := [each.id for each in subjects if len(each.shots) < config.benchmark.shots]:
        log.info("With too few solved questions, %s get fewer shots than `n_shot`.", some_of(few))
    language = config.benchmark.lang or ("zh" if name in ("ceval", "cmmlu") else "en")
    return Benchmark(language, subjects, not unanswered)


def _subject(
    id: str,
    info: SubjectInfo,
    rows: list[QuestionRow],
    solved: list[QuestionRow],
    config: EvalConfig,
) -> Subject:
    """Samples the shots with the subject's own seed, so other subjects do not change them."""
    if not rows:
        raise UserError(f"The subject {id} has no questions.")
    if unsolved := [row.place for row in solved if not row.question.answer]:
        raise UserError(f"{unsolved[0]} is a few-shot example, and has no answer.")
    count = min(config.benchmark.shots, len(solved))
    shots = random.Random(f"{config.replicas.seed} {id}").sample(solved, count)
    return Subject(id, info, [row.question for row in rows], [row.question for row in shots])


def _read_file(name: str, config: EvalConfig) -> _SubjectRows:
    path = user_path(config.benchmark.task_dir or ".") / Path(name).expanduser()
    by_subject: dict[str, list[QuestionRow]] = defaultdict(list)
    for row in _read(DataFile(LocalFileSystem(), str(path), path.name), COLUMNS):
        own = by_subject[row.subject or f"{path.name.partition('.')[0]} {row.category}".strip()]
        if own and own[0].category != row.category:
            raise UserError(f"{own[0].place} and {row.place} have one subject, in two categories.")
        own.append(row)
    if not by_subject:
        raise UserError(f"{path} has no questions.")
    chosen = {
        id: by_subject[id][: config.data.max_samples]
        for id in _selected_subjects(by_subject, config)
    }
    return {
        id: (SubjectInfo(_spaced(id), rows[0].category), rows, []) for id, rows in chosen.items()
    }


def _read_benchmark(name: str, split: str, config: EvalConfig) -> _SubjectRows:
    known = known_subjects(name)
    with open_benchmark(name, config) as (parts, listed):
        if split not in parts:
            there = f"only {some_of(parts)}" if parts else "such as test/anatomy.csv"
            raise UserError(f"{name} has no files of the split {split}, {there}.")
        if not config.benchmark.subjects and (
            absent := (listed or known).keys() - parts[split].keys()
        ):
            log.warning("%s lacks %s, so this is not the whole benchmark.", name, some_of(absent))
        found: _SubjectRows = {}
        for id in _selected_subjects(parts[split], config):
            solved = parts.get("dev", {}).get(id) if config.benchmark.shots else None
            found[id] = (
                (known | listed).get(id, SubjectInfo(_spaced(id), "")),
                _read(parts[split][id], _MMLU_COLUMNS, config.data.max_samples),
                _read(solved, _MMLU_COLUMNS) if solved else [],
            )
        return found


def _read(part: Part, columns: Columns, limit: int | None = None) -> list[QuestionRow]:
    return read_questions(islice(part.rows(columns), limit))


def _selected_subjects(subjects: Collection[str], config: EvalConfig) -> list[str]:
    if unknown := set(config.benchmark.subjects).difference(subjects):
        nearest = difflib.get_close_matches(min(unknown), subjects, n=3, cutoff=0)
        raise UserError(f"There is no subject {min(unknown)}. The nearest: {', '.join(nearest)}.")
    return sorted(set(config.benchmark.subjects or subjects))


def _spaced(id: str) -> str:
    return id.replace("_", " ")
