"""What a model's name stands for, found out without loading any weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from raytune_llm.config.option import user_path
from raytune_llm.data.chat.tokenizer import TokenizerSource, cause_of
from raytune_llm.errors import UserError, first_line

RUN_FILE = "run.json"
RESULTS_FILE = "all_results.json"  # written last, so it marks a finished run
FORMAT_VERSION = 1

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class ModelSource:
    name: str  # an absolute path or a hub id
    base: str  # where the full weights are
    adapter: str | None
    tokenizer: TokenizerSource
    stage: str | None  # the stage that made it, if it is a run folder
    positions: int | None  # the longest sequence that it takes
    labels: int | None  # its number of outputs, if it is a sequence classifier
    trust_remote_code: bool


def find_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    """Resolve a model folder, an adapter folder, a run folder or a Hugging Face id."""
    folder = user_path(name)
    if not folder.is_dir():
        return _whole_model(name, None, trust_remote_code)

    stage = None
    if (folder / RUN_FILE).exists():
        stage = read_run_file(folder)["config"]["stage"]
        if not (folder / RESULTS_FILE).exists():
            raise UserError(f"The run in {folder} has not finished. Run it again to resume it.")
    if not (folder / _ADAPTER_CONFIG).exists():
        return _whole_model(str(folder), stage, trust_remote_code)

    adapter = _read_json(folder / _ADAPTER_CONFIG)
    base = _whole_model(str(adapter.get("base_model_name_or_path")), None, trust_remote_code)
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    return ModelSource(
        name=str(folder),
        base=base.base,
        adapter=str(folder),
        tokenizer=TokenizerSource(str(folder), trust_remote_code)
        if has_tokenizer
        else base.tokenizer,
        stage=stage,
        positions=base.positions,
        labels=(base.labels or 1) if adapter.get("task_type") == "SEQ_CLS" else None,
        trust_remote_code=trust_remote_code,
    )


def find_language_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    source = find_model(name, trust_remote_code)
    if source.labels is not None:
        raise UserError(f"{name} is a classifier, and cannot write text. Give a language model.")
    return source


def find_reward_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    source = find_model(name, trust_remote_code)
    if source.labels is None:
        raise UserError(
            f"{name} has no reward head. `reward_model` must be the run folder of an rm stage, "
            "or a sequence classifier."
        )
    if source.labels > 2:
        raise UserError(f"{name} has {source.labels} labels. A reward model has one or two.")
    return source


def read_run_file(folder: Path) -> dict[str, Any]:
    run = _read_json(folder / RUN_FILE)
    if "format_version" not in run:
        raise UserError(f"{folder / RUN_FILE} was not written by raytune-llm.")
    if run["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format_version {run['format_version']}, and this version reads up to "
            f"{FORMAT_VERSION}. Upgrade raytune-llm."
        )
    return run


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def _whole_model(name: str, stage: str | None, trust_remote_code: bool) -> ModelSource:
    if Path(name).is_dir():
        name = str(Path(name).absolute())
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model folder {name}. Check the path.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(
            f"Cannot open the model {name}. Give a folder that holds config.json, or a Hugging "
            f"Face id that you can download.\n  {cause_of(error)}"
        ) from None
    classifies = any(a.endswith("ForSequenceClassification") for a in config.architectures or [])
    return ModelSource(
        name=name,
        base=name,
        adapter=None,
        tokenizer=TokenizerSource(name, trust_remote_code),
        stage=stage,
        positions=getattr(config.get_text_config(), "max_position_embeddings", None),
        labels=config.num_labels if classifies else None,
        trust_remote_code=trust_remote_code,
    )
