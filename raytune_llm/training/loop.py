"""The training loop. Every stage runs through it, on every worker."""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import transformers

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.groups import Example
from raytune_llm.data.stream import ExampleStream, StepRows
from raytune_llm.errors import UserError, some_of, without_secrets
from raytune_llm.models.saving import Saver
from raytune_llm.training.checkpoints import State, load_checkpoint, save_checkpoint, save_model
from raytune_llm.training.evaluation import BestMetricTracker, Evaluator
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.metrics import MetricsLogger, mean_of
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import EVAL_FILE, Record, RunFolder
from raytune_llm.training.trainer import StepLoader

if TYPE_CHECKING:
    from raytune_llm.training.stages import Stage

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        plan: Plan,
        stage: "Stage",
        learner: Learner,
        rows: ExampleStream,
        saver: Saver,
        folder: RunFolder,
        show: Callable[[Record], None],  # called on the first worker, after every step
    ) -> None:
        self._config, self._plan, self._stage, self._learner = config, plan, stage, learner
        self._saver, self._folder = saver, folder
        self._batches = StepLoader(rows, plan, learner.comm)
        self._feed = stage.feed(learner, self._batches)
        self._evaluator = Evaluator(stage, learner, self._feed, rows)
        self._journal = MetricsLogger(plan, folder if learner.comm.is_rank0 else None, show)
        self._rate_of = lr_schedule(config.optimizer, plan.total_steps)
        self._skips = SkippedSteps(learner.hardware.dtype == torch.float16, plan.total_steps)
        self._best = BestMetricTracker(config.evaluation)
        self._is_newly_saved = bool(plan.steps_done)

    def run(self, should_pause: Callable[[], bool]) -> bool:
        """Whether it finished. If the first worker wants a pause, it ends with a checkpoint."""
        run, owes_checkpoint = self._config.run, False  # a skipped step passes its own on
        saves_best = self._config.evaluation.load_best_model_at_end or run.save_strategy == "best"
        self._start()
        self._journal.started = time.perf_counter()
        for step in range(self._plan.steps_done + 1, self._plan.total_steps + 1):
            if self._best.is_out_of_patience:
                log.info(
                    "Stopping early: no evaluation has beaten that of step %s.", self._best.step
                )
                break
            metrics, was_skipped = self._train(step, self._batches.start_step())
            if self._is_newly_saved and not was_skipped:
                self._prune(step - 1)  # only now is the last checkpoint known to hold sound weights
            self._record(step, self._batches.current, metrics, was_skipped)
            may_pause = not was_skipped and step < self._plan.total_steps
            pauses = may_pause and self._learner.comm.broadcast(should_pause())
            owes_checkpoint |= self._is_due(run.save_strategy, run.save_steps, step)
            is_best = saves_best and self._best.step == step
            if pauses or is_best or (owes_checkpoint and not was_skipped):
                owes_checkpoint = False
                self._save(step)
            if pauses:
                return False
        self._finish()
        return True

    def _is_due(self, strategy: str, interval: float, step: int) -> bool:
        ends_epoch = self._batches.current.ends_epoch
        return is_due(strategy, interval, step, self._plan.total_steps, ends_epoch)

    def _start(self) -> None:
        plan, evaluation = self._plan, self._config.evaluation
        if plan.checkpoint and plan.steps_done:
            self._restore(load_checkpoint(self._learner, plan.checkpoint))
            return
        if plan.checkpoint:
            load_checkpoint(self._learner, plan.checkpoint, only_weights=True)
        else:
            self._learner.prime()
        if evaluation.eval_on_start or not evaluation.do_train:
            self._best.see(self._journal.add(0, 0.0, {}, self._evaluator.metrics(), logs=True))

    def _save(self, step: int) -> None:
        state = {
            "step": step,
            "batches": self._batches.taken,
            "feed": self._feed.state(),
            "unlogged": self._journal.unlogged,
        }
        save_checkpoint(self._learner, self._saver, state, self._folder)
        self._is_newly_saved = True

    def _restore(self, state: State) -> None:
        self._batches.taken = state["batches"]
        self._feed.restore(state["feed"])
        self._journal.unlogged.extend(state["unlogged"])
        if self._learner.comm.is_rank0:
            self._folder.replace_log(without_secrets(state["log"].decode()).encode())
        for record in map(json.loads, state["log"].splitlines()):
            if record["current_steps"] > self._plan.first_step:  # its checkpoint is in this folder
                self._best.see(record)

    def _train(self, step: int, examples: list[Example]) -> tuple[Metrics, bool]:
        started = time.perf_counter()
        torch.manual_seed(hash((self._config.run.seed, step, self._learner.comm.rank)))
        work = self._feed(examples, step)
        updates = [self._learner.update(groups, self._rate_of(step)) for groups in work.updates]
        speed = {
            "tokens": work.tokens,
            "tokens_per_second": work.tokens / (time.perf_counter() - started),
        }
        if work.answers and self._learner.comm.is_rank0:
            self._folder.append_completions(step, work.answers)
        was_skipped = self._skips.was_skipped(step, updates, _places(self._batches.current))
        means = mean_of([update | self._stage.derive(update) for update in updates])
        self._feed.review(means | work.metrics)
        return means | work.metrics | speed, was_skipped

    def _record(self, step: int, rows: StepRows, metrics: Metrics, was_skipped: bool) -> None:
        settings, is_last = self._config.evaluation, step == self._plan.total_steps
        run, interval = self._config.run, settings.eval_steps
        evaluates = self._is_due("steps", interval, step) if interval else rows.ends_epoch
        is_wanted = settings.has_rows and (settings.do_eval is not False or settings.eval_steps)
        own: Record = self._evaluator.metrics() if is_wanted and (evaluates or is_last) else {}
        if was_skipped:
            own["skipped_rows"] = _places(rows)
        logs = bool(own) or is_last or self._is_due(run.logging_strategy, run.logging_steps, step)
        own["lr"] = self._rate_of(step)
        self._best.see(self._journal.add(step, rows.epoch, metrics, own, logs))

    def _prune(self, step: int) -> None:
        self._is_newly_saved = False
        if self._learner.comm.is_rank0 and (limit := self._config.run.save_total_limit):
            try:
                self._folder.keep_checkpoints(limit, step, also=self._best.step)
            except UserError as error:
                log.warning("Older checkpoints stay for now. %s", error)

    def _finish(self) -> None:
        settings, best = self._config.evaluation, self._best
        if settings.load_best_model_at_end and best.record and best.step:
            log.info("The best evaluated step was %d, so that model is saved.", best.step)
            self._learner.comm.all_gather(None)  # it may be the one that is still being written
            load_checkpoint(self._learner, self._folder.checkpoint(best.step))
            if self._learner.comm.is_rank0:
                found = {
                    name: value for name, value in best.record.items() if name.startswith("eval_")
                }
                self._folder.write_json(EVAL_FILE, found | {"best_step": best.step})
        if settings.do_train and not self._learner.is_sound():
            raise UserError(f"The model's output is no longer finite, so it is not saved. {ADVICE}")
        if settings.do_train:
            save_model(self._learner, self._saver, self._folder)
        if settings.do_predict and not self._config.predicts_text:
            self._evaluator.write_predictions(self._folder)
        self._prune(self._plan.total_steps)
        self._folder.flush()


def _places(rows: StepRows) -> list[str]:
    return list(dict.fromkeys(example.place for example in rows.examples))


def in_steps(amount: float, total_steps: int) -> int:
    """Below 1, it is a share of all steps."""
    return math.ceil(amount * total_steps) if amount < 1 else int(amount)


def is_due(strategy: str, interval: float, step: int, total_steps: int, ends_epoch: bool) -> bool:
    if strategy == "steps":
        return step % in_steps(interval, total_steps) == 0
    return strategy == "epoch" and ends_epoch


def lr_schedule(settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1."""
    peak = settings.learning_rate
    if not (peak and total_steps):
        return lambda step: 0.0
    name = settings.lr_scheduler_type
    scheduler = transformers.get_scheduler(
        "constant_with_warmup" if name == "constant" else name,  # `constant` ignores the warm-up
        torch.optim.SGD([torch.zeros(1)], lr=peak),
        num_warmup_steps=in_steps(settings.warmup_steps, total_steps),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=dict(settings.lr_scheduler_kwargs),
    )
    return lambda step: peak * scheduler.lr_lambdas[0](step - 1)


ADVICE = (
    "Its checkpoints are intact, though the last may have diverged already. Start from an earlier "
    "one in a new `output_dir`, with a lower `learning_rate` or a wider `torch_dtype`."
)

_MOST_IN_A_ROW = 3
_MOST_WHILE_SCALING = 20  # float16 starts at a loss scale that overflows, and halves it each time


@dataclass
class SkippedSteps:
    scales_loss: bool
    total_steps: int
    in_a_row: int = 0

    def was_skipped(self, step: int, updates: Sequence[Metrics], rows: Sequence[str]) -> bool:
        """Raises once there have been too many."""
        failed = next((u for u in updates if not math.isfinite(u["grad_norm"])), None)
        self.in_a_row = self.in_a_row + 1 if failed else 0
        if not failed:
            return False
        is_loss = not math.isfinite(failed["loss"])
        cause = f"The loss is {failed['loss']}" if is_loss else "The gradient is not finite"
        log.warning(
            "%s at step %d, so it is skipped. Its rows: %s.", cause, step, some_of(rows, "; ", 8)
        )
        most = _MOST_WHILE_SCALING if self.scales_loss and not is_loss else _MOST_IN_A_ROW
        if self.in_a_row >= min(most, self.total_steps):
            raise UserError(
                f"{cause} at step {step}, and {self.in_a_row} steps in a row were skipped, so the "
                f"run stops. {ADVICE}"
            )
        return True
