"""What `--help` prints: one screen for each command, and its other keys by section or by search."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields
from itertools import groupby
from typing import Any, NamedTuple

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.conformance import ConformanceConfig
from raytune_llm.config.option import choices_of
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.titles import TITLES
from raytune_llm.errors import UserError

_FLAGS = ("-h", "--help")
_WIDTH = 100
_NAME_WIDTH = 24


class Command(NamedTuple):
    summary: str
    example: str
    common: str = ""  # the keys on its first screen
    remarks: str = ""


_TRAINING = (
    "model_name_or_path dataset output_dir finetuning_type lora_rank quantization_bit "
    "learning_rate num_train_epochs global_batch_size cutoff_len num_workers deepspeed"
)
_COMMANDS = {
    "chat": Command(
        "talk to a model in the terminal, without Ray",
        "--model_name_or_path saves/mine",
        "model_name_or_path adapter_name_or_path temperature max_new_tokens",
    ),
    "check": Command(
        "show what `train` would train on, without Ray or weights",
        "my_config.yaml --cluster 4x24",
        "model_name_or_path dataset cutoff_len template",
        "It takes the keys of `train`. --dump FILE writes the token ids, a JSON line per group. "
        "--cluster plans for GPUs such as 4x24 or 2x8xH100, or for a cluster's YAML file.",
    ),
    "conformance": Command(
        "check architectures, or your checkpoint, against transformers and PEFT",
        "qwen3 gemma3",
        "model_name_or_path real_weights output_file num_workers",
        "It takes names of architectures in place of a config file.",
    ),
    "demo": Command(
        "SFT, a reward model and PPO on a small model, with responses before and after",
        "--output_dir saves/demo",
        "output_dir",
        "Other keys of `train` apply to all three stages.",
    ),
    "eval": Command(
        "score models on a benchmark, or on their responses to a dataset",
        "--model_name_or_path saves/mine --task mmlu",
        "model_name_or_path task n_shot dataset reward_funcs max_samples save_dir num_workers",
    ),
    "export": Command(
        "merge a run's adapters into one model folder, and write a GGUF",
        "--model_name_or_path saves/mine --export_dir exports/mine",
        "model_name_or_path adapter_name_or_path export_dir export_gguf",
    ),
    "infer": Command(
        "generate a response to each row of a dataset",
        "--model_name_or_path saves/mine --dataset rows.jsonl --output_file out.jsonl",
        "model_name_or_path dataset output_file temperature max_new_tokens num_workers",
    ),
    "serve": Command(
        "an OpenAI-compatible API",
        "--model_name_or_path saves/mine --port 8000",
        "model_name_or_path adapter_name_or_path reward_model host port api_key infer_backend",
    ),
    "sweep": Command(
        "search for good settings, with Ray Tune",
        "jobs/configs/sweep.yaml",
        "sweep.space sweep.metric sweep.search sweep.num_samples sweep.time_budget_s",
        "It also takes the keys of `train`.",
    ),
    "train": Command(
        f"run a stage: {', '.join(STAGES)}",
        "--stage sft --model_name_or_path Qwen/Qwen3-8B --dataset rows.jsonl",
        _TRAINING,
    ),
    "ui": Command("train, evaluate, export and chat in a browser", "--port 7860", "host port"),
}
# The other commands take the keys of the stages.
_CONFIGS = COMMANDS | {"chat": COMMANDS["serve"], "conformance": ConformanceConfig}


class _Key(NamedTuple):
    name: str
    option: Field[Any]
    section: str
    stages: list[str]  # those that take it, unless all do
    default: Any


def overview() -> str:
    commands = [f"  {name:<12} {each.summary}" for name, each in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: raytune-llm COMMAND [CONFIG.yaml|.json] [--key value ...]\n",
            *commands,
            "\nFlags win over the file. `raytune-llm COMMAND --help` shows the keys, and",
            "`raytune-llm --version` gives the version.",
        ]
    )


def asks_for_help(arguments: Sequence[str]) -> bool:
    return any(each.partition("=")[0] in _FLAGS for each in arguments)


def describe(command: str, arguments: Sequence[str], stage: str | None = None) -> str:
    """The words after `--help` are a section or a search. A `--stage` leaves out other stages."""
    flags = [part for each in arguments for part in each.split("=")]
    if "--stage" in flags[:-1] and (given := flags[flags.index("--stage") + 1].lower()) in STAGES:
        stage = stage or given
    start = min(flags.index(flag) for flag in _FLAGS if flag in flags) + 1
    end = next((at for at in range(start, len(flags)) if flags[at].startswith("-")), len(flags))
    keys, query = list(_keys(command, stage)), " ".join(flags[start:end]).lower()
    if not query:
        return _first_screen(command, keys)
    if not (found := _search(keys, query)):
        raise UserError(f"No key of `{command}` matches `{query}`. `--help all` lists them all.")
    sections = groupby(found, lambda key: key.section)
    return "\n\n".join("\n".join([f"{title}:", *map(_in_full, own)]) for title, own in sections)


def _keys(command: str, stage: str | None) -> Iterator[_Key]:
    configs: Mapping[str, Any] = {stage: STAGES[stage]} if stage else STAGES
    if command in _CONFIGS:
        configs = {command: _CONFIGS[command]}
    if command == "sweep":
        for option in fields(SweepSettings):
            yield _Key(f"sweep.{option.name}", option, TITLES[SweepSettings].en, [], option.default)
    owners: dict[Any, list[str]] = {}
    for name, config in configs.items():
        for section in fields(config):
            owners.setdefault(section.type, []).append(name)
    defaults = STAGES[stage].defaults if stage and command not in _CONFIGS else {}
    for kind, names in owners.items():
        title = TITLES[kind].en if kind in TITLES else command.capitalize()
        for option in fields(kind):
            stages = names if len(names) < len(configs) else []
            yield _Key(
                option.name, option, title, stages, defaults.get(option.name, option.default)
            )


def _search(keys: list[_Key], query: str) -> list[_Key]:
    if query == "all":
        return keys
    if section := [key for key in keys if key.section.lower() == query]:
        return section
    return [key for key in keys if all(word in _searched(key) for word in query.split())]


def _searched(key: _Key) -> str:
    return f"{key.section} {_in_full(key)}".lower()


def _first_screen(command: str, keys: list[_Key]) -> str:
    own, by_name = _COMMANDS[command], {key.name: key for key in keys}
    sections = ", ".join(dict.fromkeys(key.section for key in keys))
    return "\n\n".join(
        [
            f"usage: raytune-llm {command} [CONFIG.yaml|.json] [--key value ...]",
            _filled(f"{own.summary[0].upper()}{own.summary[1:]}. {own.remarks}"),
            f"  raytune-llm {command} {own.example}",
            "\n".join(["Common keys:", *(_in_brief(by_name[name]) for name in own.common.split())]),
            _filled(
                "`--help WORD` searches all keys, `--help all` lists them, and `--help SECTION` "
                f"shows one of: {sections}."
            ),
        ]
    )


def _in_brief(key: _Key) -> str:
    first_sentence = key.option.metadata["help"].split(". ")[0].removesuffix(".")
    name = f"  --{key.name}".ljust(_NAME_WIDTH) + " "
    return _filled(f"{first_sentence} {_default(key)}", name, " " * (_NAME_WIDTH + 1))


def _in_full(key: _Key) -> str:
    text = key.option.metadata["help"]
    if choices := choices_of(key.option):
        text += f" One of {', '.join(map(str, choices))}."
    stages = f"[{', '.join(key.stages)}]" if key.stages else ""
    heading = " ".join(filter(None, [f"  --{key.name}", stages, _default(key)]))
    return f"{heading}\n{_filled(text, ' ' * 6, ' ' * 6)}"


def _default(key: _Key) -> str:
    value = key.default
    shown = str(value).lower() if isinstance(value, bool) else value
    return f"(default: {shown})" if isinstance(value, str | int | float) else ""


def _filled(text: str, first: str = "", others: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=others)
