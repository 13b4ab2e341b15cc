"""The sections of settings that every stage has. Their keys share one flat namespace."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option

_OFF = {"false": "no"}  # what most YAML readers make of a bare `no`


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    global_batch_size: int | None = option(
        None,
        help="Rows in a step (default: per_device_train_batch_size x gradient_accumulation_steps "
        "x num_workers).",
        ge=1,
    )
    per_device_train_batch_size: int = option(8, help="See `global_batch_size`.", ge=1)
    gradient_accumulation_steps: int = option(1, help="See `global_batch_size`.", ge=1)
    max_tokens_per_pass: int | None = option(
        None,
        help="Tokens in a forward pass. It sets memory and speed, never the result (default: what "
        "suits the device, at most per_device_train_batch_size x cutoff_len).",
        ge=1,
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    output_dir: str | None = option(
        None,
        help="The run folder: a path or a URI (default: saves/<stage>-<date>-<time>).",
        min_length=1,
    )
    overwrite_output_dir: bool = option(
        False, help="Replace the folder's run, unless it is unfinished and has these settings."
    )
    resume_from_checkpoint: str | bool | None = option(
        None, help="A checkpoint to go on from, or a run folder for its last one."
    )
    resume_only_model: bool = option(False, help="Take only its weights, and start at step 0.")
    num_train_epochs: float = option(3.0, help="Passes over the data.", gt=0)
    max_steps: int = option(-1, help="Steps to take, in place of epochs; -1 is unset.", ge=-1)
    seed: int = option(42, help="Seeds weights, data order, dropout and sampling.", ge=0, lt=2**32)
    logging_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        help="When trainer_log.jsonl gets a line, besides at evaluations and at the end.",
        aliases=_OFF,
    )
    logging_steps: int | float = option(
        1, help="Steps between those lines, or below 1 a share of all steps.", gt=0
    )
    save_strategy: Literal["steps", "epoch", "best", "no"] = option(
        "steps",
        help="When a checkpoint is saved: every `save_steps`, after each epoch, or at each new "
        "best evaluation. A run that is stopped saves one in any case.",
        aliases=_OFF,
    )
    save_steps: int | float = option(
        500, help="Steps between checkpoints, or below 1 a share of all steps.", gt=0
    )
    save_total_limit: int | None = option(
        None, help="Keep only this many of the last checkpoints, and the best one.", ge=1
    )
