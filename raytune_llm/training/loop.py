"""The training loop. Every stage runs through it, on every worker."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean

import torch

from raytune_llm.config.stages import TrainConfig
from raytune_llm.data.stream import ExampleStream
from raytune_llm.errors import UserError
from raytune_llm.models.saving import Saver
from raytune_llm.training.checkpoints import load_checkpoint, save_checkpoint
from raytune_llm.training.feeds import Feed, groups_of
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import Record, RunFolder
from raytune_llm.training.schedule import rate_schedule

_EVAL_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Loop:
    config: TrainConfig
    plan: Plan
    learner: Learner
    feed: Feed
    rows: ExampleStream
    folder: RunFolder
    saver: Saver
    show: Callable[[Record], None]  # called on the first worker, after every step

    def run(self) -> None:
        world, settings, last = self.learner.world, self.config.run, self.plan.total_steps
        if done := self.plan.steps_done:
            load_checkpoint(self.learner, self.folder.checkpoint(done))
        else:
            self.learner.prime()
        steps = world.relay(self.rows.steps(skip=done))
        rate_of = rate_schedule(self.config.optimizer, last)
        eval_steps = self.config.evaluation.eval_steps
        started, unlogged = time.perf_counter(), []

        for step in range(done + 1, last + 1):
            step_started = time.perf_counter()
            torch.manual_seed(hash((settings.seed, step, world.rank)))
            rows = next(steps)
            work = self.feed(rows.examples, step)
            metrics = _mean([self.learner.update(groups, rate_of(step)) for groups in work.updates])
            _require_finite(metrics, step)
            speed = work.tokens / (time.perf_counter() - step_started)
            unlogged.append(
                metrics | work.metrics | {"tokens": work.tokens, "tokens_per_second": speed}
            )

            is_due = step % eval_steps == 0 if eval_steps else rows.ends_epoch
            evaluation = self._evaluate() if is_due or step == last else {}
            logs = bool(evaluation) or step % settings.logging_steps == 0 or step == last
            if world.is_first:
                position = self._position(step, rows.epoch, time.perf_counter() - started)
                record = position | _mean(unlogged) | evaluation | {"lr": rate_of(step)}
                if logs:
                    self.folder.append(record)
                self.show(record | {"logged": logs})
            if logs:
                unlogged.clear()
            if step % settings.save_steps == 0:
                save_checkpoint(self.learner, self.saver, step, self.folder.checkpoint(step))

    def _evaluate(self) -> Metrics:
        if not (self.plan.held_out_rows or "eval" in self.plan.counts):
            return {}
        chunks = self.learner.world.relay(self.rows.evaluation(_EVAL_ROWS_AT_ONCE))
        metrics = self.learner.evaluate(map(groups_of, chunks))
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _position(self, step: int, epoch: float, elapsed: float) -> Record:
        remaining = elapsed / (step - self.plan.steps_done) * (self.plan.total_steps - step)
        return {
            "current_steps": step,
            "total_steps": self.plan.total_steps,
            "epoch": round(epoch, 4),
            "elapsed_time": str(timedelta(seconds=round(elapsed))),
            "remaining_time": str(timedelta(seconds=round(remaining))),
        }


def _mean(metrics: Sequence[Metrics]) -> Metrics:
    """A norm that is not finite, from an fp16 step that was skipped, is left out."""
    values = {name: [each[name] for each in metrics if name in each] for name in metrics[-1]}
    if "grad_norm" in values:
        values["grad_norm"] = list(filter(math.isfinite, values["grad_norm"]))
    return {name: fmean(found) for name, found in values.items() if found}


def _require_finite(metrics: Metrics, step: int) -> None:
    if not math.isfinite(metrics["loss"]):
        raise UserError(
            f"The loss is {metrics['loss']} at step {step}, so the run stops. Lower "
            "`learning_rate`, or use a wider `torch_dtype`."
        )
