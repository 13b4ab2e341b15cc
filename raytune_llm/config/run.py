"""Settings of the batch size, and of a run's length, seed, logs and checkpoints."""

import math
from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import (
    Unused,
    changed,
    option,
    require_count_or_share,
)
from raytune_llm.errors import UserError

_OFF = {"false": "no"}  # what most YAML readers make of a bare `no`


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    global_batch_size: int | None = option(
        None,
        help="Rows in one optimiser step, over all workers; in GRPO, completions (default: "
        "per_device_train_batch_size x gradient_accumulation_steps x num_workers).",
        ge=1,
    )
    per_device_train_batch_size: int = option(
        8,
        help="Rows per worker and accumulation step: a factor of the default `global_batch_size`.",
        ge=1,
    )
    gradient_accumulation_steps: int = option(
        1, help="Accumulation steps: a factor of the default `global_batch_size`.", ge=1
    )
    max_tokens_per_pass: int | None = option(
        None,
        help="Maximum tokens in a micro-batch. It trades memory for speed "
        "(default: what suits the device, at most per_device_train_batch_size x cutoff_len).",
        ge=1,
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    output_dir: str | None = option(
        None,
        help="Run folder, for checkpoints, logs and the model: a path or a URI (default: "
        "saves/<stage>-<date>-<time>).",
        min_length=1,
    )
    overwrite_output_dir: bool = option(
        False,
        help="Replace the run in `output_dir`, unless it is unfinished and has the same settings.",
    )
    resume_from_checkpoint: str | bool | None = option(
        None, help="Checkpoint to resume from, or a run folder for its last checkpoint."
    )
    resume_only_model: bool = option(
        False, help="Take only the weights of `resume_from_checkpoint`, and start at step 0."
    )
    num_train_epochs: float = option(3.0, help="Number of epochs to train.", gt=0)
    max_steps: int = option(
        -1, help="Number of steps to train, instead of `num_train_epochs`; -1 is unset.", ge=-1
    )
    seed: int = option(
        42,
        help="Random seed of weight initialisation, data order, dropout and sampling.",
        ge=0,
        lt=2**32,
    )
    logging_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        help="When metrics are written to trainer_log.jsonl, besides at evaluations and at the "
        "end.",
        aliases=_OFF,
    )
    logging_steps: int | float = option(
        1, help="Steps between log lines, or below 1 a fraction of all steps.", gt=0
    )
    save_strategy: Literal["steps", "epoch", "best", "no"] = option(
        "steps",
        help="When a checkpoint is saved: every `save_steps`, after each epoch, or at each new "
        "best evaluation. A run that is stopped always saves one.",
        aliases=_OFF,
    )
    save_steps: int | float = option(
        500, help="Steps between checkpoints, or below 1 a fraction of all steps.", gt=0
    )
    save_total_limit: int | None = option(
        None, help="Keep only this many of the latest checkpoints, and the best one.", ge=1
    )


def check_run(run: RunSettings) -> Unused:
    require_count_or_share("logging_steps", run.logging_steps)
    require_count_or_share("save_steps", run.save_steps)
    if run.max_steps == 0:
        raise UserError("`max_steps` cannot be 0. Give a positive number, or -1 to count epochs.")
    if run.resume_only_model and not run.resume_from_checkpoint:
        raise UserError("`resume_only_model` needs `resume_from_checkpoint`.")
    unused: Unused = {}
    for kind in ("logging", "save"):
        if (strategy := getattr(run, f"{kind}_strategy")) != "steps":
            reason = f"`{kind}_strategy` is {strategy}"
            unused |= dict.fromkeys(changed(run, f"{kind}_steps"), reason)
    if run.max_steps > 0:
        unused |= dict.fromkeys(changed(run, "num_train_epochs"), "`max_steps` is set")
    return unused


def in_steps(amount: float, total_steps: int) -> int:
    """A number of steps, given as one or, if below 1, as a fraction of all steps."""
    return math.ceil(amount * total_steps) if amount < 1 else int(amount)
