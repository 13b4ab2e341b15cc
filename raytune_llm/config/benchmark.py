"""Config of `raytune-llm eval`: a multiple-choice benchmark, or generation on a dataset."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.online import ExternalServerSettings
from raytune_llm.config.option import changed, option, warn_of_unused
from raytune_llm.config.paths import is_url, refuse_password
from raytune_llm.config.rewards import RewardSettings, check_rewards
from raytune_llm.config.serve import GeneratorConfig, ReplicaSettings, check_generator
from raytune_llm.errors import UserError

Language = Literal["en", "zh"]


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    task: str | None = option(
        None,
        help="Multiple-choice benchmark: mmlu, ceval, cmmlu, or a file or folder of your own.",
        min_length=1,
    )
    task_dir: str | None = option(
        None,
        help="Folder or zip file that holds the benchmark (default: ./evaluation, else the hub).",
    )
    subjects: tuple[str, ...] = option(
        (), help="Subjects of the benchmark to evaluate (default: all)."
    )
    lang: Language | None = option(
        None, help="Language of the benchmark's prompt (default: zh for ceval and cmmlu, else en)."
    )
    n_shot: int = option(5, help="Number of solved examples (shots) before each question.", ge=0)
    cutoff_len: int | None = option(
        None, help="Maximum tokens in a prompt (default: the model's context length).", ge=2
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    save_dir: str | None = option(
        None, help="New folder for the results (default: saves/eval-<date>-<time>).", min_length=1
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(GeneratorConfig):
    benchmark: TaskSettings
    data: SourceSettings
    prediction: PredictSettings
    rewards: RewardSettings
    servers: ExternalServerSettings
    replicas: ReplicaSettings
    output: OutputSettings


def check_eval(config: EvalConfig) -> None:
    check_generator(config)
    if bool(config.benchmark.task) == bool(config.data.dataset):
        raise UserError(
            "Give `task` for a multiple-choice benchmark, or `eval_dataset` for generation, "
            "and not both."
        )
    if config.benchmark.task:
        sections = config.generation, config.prediction, config.rewards, config.servers
        keys = [key for section in (*sections, config.data) for key in changed(section)]
        keys = [key for key in keys if key not in ("split", "max_samples")]
        warn_of_unused(dict.fromkeys(keys, "`task` compares the options' letters"))
        return
    for url in filter(is_url, config.rewards.reward_model):
        refuse_password(url)
    unused = check_rewards(config.rewards, config.generation.max_new_tokens)
    warn_of_unused(unused | dict.fromkeys(changed(config.benchmark), "`task` is not set"))
