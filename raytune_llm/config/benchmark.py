"""The config of `raytune-llm eval`: a benchmark, or answers to a dataset."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.online import SideServerSettings
from raytune_llm.config.option import changed, option, warn_of_unused
from raytune_llm.config.paths import is_url, refuse_password
from raytune_llm.config.rewards import RewardSettings, check_rewards
from raytune_llm.config.serve import GeneratorConfig, ReplicaSettings, check_generator
from raytune_llm.errors import UserError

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
class EvalConfig(GeneratorConfig):
    benchmark: TaskSettings
    data: SourceSettings
    prediction: PredictSettings
    rewards: RewardSettings
    servers: SideServerSettings
    replicas: ReplicaSettings
    output: OutputSettings


def check_eval(config: EvalConfig) -> None:
    check_generator(config)
    if bool(config.benchmark.task) == bool(config.data.dataset):
        raise UserError(
            "Give `task` for a multiple-choice benchmark, or `eval_dataset` for rows to answer, "
            "and not both."
        )
    if config.benchmark.task:
        sections = config.generation, config.prediction, config.rewards, config.servers
        idle = [key for section in (*sections, config.data) for key in changed(section)]
        idle = [key for key in idle if key not in ("split", "max_samples")]
        warn_of_unused(dict.fromkeys(idle, "`task` compares the options' letters"))
        return
    for url in filter(is_url, config.rewards.reward_model):
        refuse_password(url)
    unused = check_rewards(config.rewards, config.generation.max_new_tokens)
    warn_of_unused(unused | dict.fromkeys(changed(config.benchmark), "`task` is not set"))
