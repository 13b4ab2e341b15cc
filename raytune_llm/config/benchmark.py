"""The config of `raytune-llm eval`: a benchmark, or answers to a dataset."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.online import SideServerSettings
from raytune_llm.config.option import option
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.serve import CopySettings, SpeakingConfig

Language = Literal["en", "zh"]


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    task: str | None = option(
        None, help="mmlu, ceval, cmmlu, or a multiple-choice file or folder of yours.", min_length=1
    )
    task_dir: str | None = option(
        None, help="The folder or zip that holds it (default: ./evaluation, else the hub)."
    )
    subjects: tuple[str, ...] = option((), help="Only these (default: all).")
    lang: Language | None = option(
        None, help="The language of the prompt (default: zh for ceval and cmmlu, else en)."
    )
    n_shot: int = option(5, help="Solved questions that come before each one.", ge=0)
    cutoff_len: int | None = option(
        None, help="The most tokens in a prompt (default: what the model takes).", ge=2
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    save_dir: str | None = option(
        None, help="A new folder for the results (default: saves/eval-<date>-<time>).", min_length=1
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SpeakingConfig):
    exam: TaskSettings
    data: SourceSettings
    prediction: PredictSettings
    rewards: RewardSettings
    servers: SideServerSettings
    copies: CopySettings
    output: OutputSettings
