"""Writes options.md from the settings: python docs/options.py"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from raytune_llm.config.cluster import Deployment, DeploymentSettings
from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.option import choices_of
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.titles import TITLES

INTRODUCTION = """\
# Options

A command takes `[CONFIG.yaml|.json] [--key value ...]`, and flags win over the file. \
`--key=value`, `key=value` and `--key-name` work too. A list is written `a,b` or, after a flag, \
`a b`. A dotted key sets one leaf: `--deployments.policy.num_replicas 2`.

An unknown key, a key of another stage and a key given twice in a file or among the flags are \
errors. A key that another one leaves without effect gets a warning. \
`bf16: true` and `fp16: true` set `torch_dtype`. \
[Other tools' keys](migrating.md) are translated.

`stage` is `pt`, `sft` (the default), `rm`, `dpo`, `kto`, `orpo`, `simpo`, `cpo`, `ppo`, `grpo` or \
`gkd`. `chat` takes the keys of `serve`, and `sweep` those of `train`.

`raytune-llm COMMAND --help` shows the common keys. `--help WORD` searches all of them, \
`--help SECTION` shows one of the sections below, and `--stage` leaves out other stages' keys.

`python docs/options.py` writes this page from the settings."""


def parts() -> Iterator[str]:
    owners: dict[Any, list[str]] = defaultdict(list)
    for name, config in (STAGES | COMMANDS).items():
        for section in fields(config):
            owners[section.type].append(name)
    shown: set[Field[Any]] = set()
    yield INTRODUCTION
    for section, names in owners.items():
        yield f"## {TITLES[section].en}"
        yield f"For {', '.join(names).replace(', '.join(STAGES), 'every stage')}."
        if earlier := [f"`{each.name}`" for each in fields(section) if each in shown]:
            yield f"As above: {', '.join(earlier)}."
        if new := [each for each in fields(section) if each not in shown]:
            yield table(new)
        shown.update(new)
        if section is DeploymentSettings:
            yield "These go under each role in `deployments`:"
            yield table(fields(Deployment))
    yield "## Sweeps"
    yield table(fields(SweepSettings), "sweep.")


def table(options: Any, prefix: str = "") -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for option in options:
        meaning = option.metadata["help"]
        if choices := choices_of(option):
            meaning += f" One of {', '.join(f'`{each}`' for each in choices)}."
        lines.append(f"| `{prefix}{option.name}` | {default(option)} | {meaning} |")
    return "\n".join(lines)


def default(option: Field[Any]) -> str:
    match option.default:
        case bool(value):
            return f"`{str(value).lower()}`"
        case int(value) | float(value):
            return f"`{value:.10g}`"
        case str(value) | (value,):
            return f"`{value}`"
    return "required" if option.default is option.default_factory is MISSING else ""


def page() -> str:
    return "\n\n".join(parts()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
