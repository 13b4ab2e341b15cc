"""Config of `raytune-llm eval`: a benchmark, tasks of lm-eval's, or generation on a dataset."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from raytune_llm.config.data import SourceSettings, typed_values
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.online import ExternalServerSettings
from raytune_llm.config.option import Unused, changed, option, require_package, warn_of_unused
from raytune_llm.config.paths import is_url, refuse_password
from raytune_llm.config.rewards import RewardSettings, check_rewards
from raytune_llm.config.serve import GeneratorConfig, ReplicaSettings, check_generator
from raytune_llm.config.task_names import is_for_harness
from raytune_llm.errors import UserError

Language = Literal["en", "zh"]


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    task: str | None = option(
        None,
        help="Benchmark: mmlu, ceval, cmmlu, or a file or folder of questions. Or a list of "
        "lm-eval's tasks, as names or YAML files, such as gsm8k,lm_eval:mmlu.",
        min_length=1,
    )
    task_dir: str | None = option(
        None,
        help="Folder or zip file that holds the benchmark (default: ./evaluation, else the hub), "
        "or a folder of more tasks for lm-eval.",
    )
    subjects: tuple[str, ...] = option(
        (), help="Subjects of the benchmark to evaluate (default: all)."
    )
    lang: Language | None = option(
        None, help="Language of the benchmark's prompt (default: zh for ceval and cmmlu, else en)."
    )
    n_shot: int | None = option(
        None,
        help="Number of solved examples (shots) before each question (default: 5, or an lm-eval "
        "task's own).",
        ge=0,
    )
    cutoff_len: int | None = option(
        None, help="Maximum tokens in a prompt (default: the model's context length).", ge=2
    )

    @property
    def shots(self) -> int:
        """For a multiple-choice benchmark of ours."""
        return 5 if self.n_shot is None else self.n_shot

    @property
    def is_for_harness(self) -> bool:
        return bool(self.task and is_for_harness(self.task, self.task_dir))


@dataclass(frozen=True, kw_only=True)
class HarnessSettings:
    """For lm-eval's tasks, with lm-eval's own names and defaults."""

    apply_chat_template: bool = option(
        False, help="Ask an lm-eval task's questions through the chat template."
    )
    fewshot_as_multiturn: bool = option(
        True, help="With the chat template, make each few-shot example a turn of its own."
    )
    fewshot_random_seed: int = option(
        1234, help="Random seed of an lm-eval task's few-shot examples.", ge=0
    )
    system_instruction: str | None = option(
        None, help="System prompt before each question of an lm-eval task."
    )
    gen_kwargs: dict[str, Any] = option(
        {}, help="Changes to an lm-eval task's generation settings, such as {until: [Question]}."
    )
    think_end_token: str | None = option(
        None,
        help="Text that ends reasoning, such as </think>. An lm-eval task scores what follows it.",
        min_length=1,
    )
    confirm_run_unsafe_code: bool = option(
        False, help="Allow lm-eval tasks that run the model's code on this machine, unsandboxed."
    )

    @property
    def generation_overrides(self) -> dict[str, Any]:
        """`gen_kwargs` with their types. A stop string stays a text, even if it is a number."""
        return {k: v if k == "until" else typed_values(v) for k, v in self.gen_kwargs.items()}


@dataclass(frozen=True, kw_only=True)
class PassAtSettings:
    num_generations: int | None = option(
        None,
        help="Completions sampled for each row of `eval_dataset` (default: the largest "
        "`pass_at_k`, or 1).",
        ge=1,
    )
    pass_at_k: tuple[int, ...] = option(
        (), help="Each k for which to estimate pass@k (default: `num_generations`, if above 1)."
    )

    @property
    def samples(self) -> int:
        return self.num_generations or max(self.pass_at_k, default=1)

    @property
    def ks(self) -> tuple[int, ...]:
        return self.pass_at_k or (self.samples,) * (self.samples > 1)


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    save_dir: str | None = option(
        None, help="New folder for the results (default: saves/eval-<date>-<time>).", min_length=1
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(GeneratorConfig):
    benchmark: TaskSettings
    harness: HarnessSettings
    data: SourceSettings
    pass_at: PassAtSettings
    prediction: PredictSettings
    rewards: RewardSettings
    servers: ExternalServerSettings
    replicas: ReplicaSettings
    output: OutputSettings


def with_given_generation(config: EvalConfig, given: Collection[str]) -> EvalConfig:
    """Adds to `gen_kwargs` the generation keys that were given, even at their default values."""
    if not config.benchmark.is_for_harness:
        return config
    keys = {key: value for key, value in vars(config.generation).items() if key in given}
    keys = {key: value for key, value in keys.items() if value is not None}
    if keys.keys() & {"temperature", "top_p", "top_k"}:
        keys.setdefault("do_sample", keys.get("temperature") != 0)
    harness = replace(config.harness, gen_kwargs=keys | config.harness.gen_kwargs)
    return replace(config, harness=harness)


def check_eval(config: EvalConfig) -> None:
    check_generator(config)
    if bool(config.benchmark.task) == bool(config.data.dataset):
        raise UserError(
            "Give `task` for a benchmark, or `eval_dataset` for your own rows, and not both."
        )
    if config.benchmark.is_for_harness:
        warn_of_unused(_check_harness(config))
    elif config.benchmark.task:
        sections = config.generation, config.harness, *_row_sections(config)
        keys = [key for section in sections for key in changed(section)]
        keys = [key for key in keys if key not in ("split", "max_samples")]
        warn_of_unused(dict.fromkeys(keys, "`task` compares the options' letters"))
    else:
        warn_of_unused(_check_rows(config))


def _row_sections(config: EvalConfig) -> tuple[Any, ...]:
    return config.prediction, config.pass_at, config.rewards, config.servers, config.data


def _check_harness(config: EvalConfig) -> Unused:
    needed_by = f"There is no benchmark {config.benchmark.task} on disk, and lm-eval's task"
    require_package("lm_eval", needed_by, "lm-eval")
    keys = [key for section in _row_sections(config) for key in changed(section)]
    keys = [key for key in keys if key != "max_samples"]
    keys += changed(config.benchmark, "subjects", "lang")
    unused = dict.fromkeys(keys, "an lm-eval task has its own data and metrics")
    if not config.harness.apply_chat_template:
        keys = changed(config.chat) + changed(config.harness, "fewshot_as_")
        unused |= dict.fromkeys(keys, "`apply_chat_template` is not set")
    return unused


def _check_rows(config: EvalConfig) -> Unused:
    for url in filter(is_url, config.rewards.reward_model):
        refuse_password(url)
    generation, pass_at = config.generation, config.pass_at
    if min(pass_at.pass_at_k, default=1) < 1 or max(pass_at.pass_at_k, default=1) > pass_at.samples:
        raise UserError("Each of `pass_at_k` must be from 1 to `num_generations`.")
    is_greedy = generation.do_sample is False or generation.temperature == 0
    if pass_at.samples > 1 and (is_greedy or generation.num_beams > 1):
        raise UserError(
            "Without sampling, all completions of a row would be the same. Set a `temperature` "
            "above 0 and no `num_beams`, or remove `num_generations` and `pass_at_k`."
        )
    unused = check_rewards(config.rewards, generation.max_new_tokens)
    keys = changed(config.benchmark) + changed(config.harness)
    return unused | dict.fromkeys(keys, "`task` is not set")
