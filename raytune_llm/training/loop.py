"""The training loop. Every stage runs through it, on every worker.

It seeds each step, sets its learning rate and hands its rows to the stage's trainer. Then it logs,
evaluates and saves as they fall due.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.run import in_steps
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.groups import Example, Group
from raytune_llm.data.stream import ExampleStream
from raytune_llm.errors import UserError, some_of, without_secrets
from raytune_llm.losses.terms import LossFn
from raytune_llm.models.saving import Saver
from raytune_llm.training.checkpoints import Checkpointer, State
from raytune_llm.training.evaluation import BestMetricTracker, Evaluator
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.metrics import MetricsLogger, mean_of
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import EVAL_FILE, Record, RunFolder
from raytune_llm.training.trainer import EvalBatch, Stage, StepLoader, StepResult

log = logging.getLogger(__name__)

_MAX_SKIPS_IN_A_ROW = 3
_MAX_SKIPS_WHILE_SCALING = 20  # float16 starts at a loss scale that overflows, and halves it
_DIVERGENCE_ADVICE = (
    "Its checkpoints are intact, though the last may have diverged already. Start from an earlier "
    "one in a new `output_dir`, with a lower `learning_rate` or a wider `torch_dtype`."
)


@dataclass(frozen=True)
class OfflineTrainer:
    """The trainer of every stage that does not sample: one update on the rows as they are."""

    learner: Learner
    loss: LossFn
    loader: StepLoader
    # Adds the columns that the loss reads, such as the reference model's log-probs in DPO.
    prepare: Callable[[list[Group]], list[Group]] = list

    def train_step(self, examples: list[Example], step: int, learning_rate: float) -> StepResult:
        groups = self._groups(examples)
        self.learner.forward_backward(groups, self.loss)
        update = self.learner.optim_step(learning_rate)
        return StepResult([update], sum(group.size for group in groups), {})

    def prepare_eval(self, examples: list[Example]) -> EvalBatch:
        return EvalBatch(self._groups(examples), {})

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _groups(self, examples: list[Example]) -> list[Group]:
        return self.prepare([group for example in examples for group in example.groups])


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        plan: Plan,
        stage: Stage,
        learner: Learner,
        rows: ExampleStream,
        saver: Saver,
        folder: RunFolder,
        on_record: Callable[[Record], None],  # called on rank 0, after every step
    ) -> None:
        self._config, self._plan, self._stage, self._learner = config, plan, stage, learner
        self._folder, self._comm = folder, learner.comm
        self._checkpoints = Checkpointer(learner, saver, folder)
        self._loader = StepLoader(rows, plan, self._comm)
        self._trainer = stage.trainer(learner, stage.loss, self._loader)
        self._evaluator = Evaluator(stage, learner, self._trainer, rows)
        self._logger = MetricsLogger(plan, folder if self._comm.is_rank0 else None, on_record)
        self._learning_rate = lr_schedule(config.optimizer, plan.total_steps)
        self._best = BestMetricTracker(config.evaluation)
        self._skips_in_a_row = 0
        self._is_prune_due = bool(plan.steps_done)

    def run(self, should_pause: Callable[[], bool], should_stop: Callable[[], bool] = bool) -> bool:
        """Returns whether the run finished. If rank 0 asks for a pause, it saves and returns."""
        with closing(self._checkpoints.uploads) as uploads:
            is_finished = self._run_steps(should_pause, should_stop)
            uploads.finish()
        return is_finished

    def _run_steps(self, should_pause: Callable[[], bool], should_stop: Callable[[], bool]) -> bool:
        run, is_save_due = self._config.run, False  # after a skipped step, the save stays due
        saves_best = self._config.evaluation.load_best_model_at_end or run.save_strategy == "best"
        self._start()
        self._logger.started = time.perf_counter()
        for step in range(self._plan.steps_done + 1, self._plan.total_steps + 1):
            if self._best.is_out_of_patience:
                log.info(
                    "Stopping early: no evaluation has beaten that of step %s.", self._best.step
                )
                break
            if bool(self._config.reports.callbacks) and self._comm.broadcast(should_stop()):
                if self._evaluate_after_all(step - 1) and saves_best:
                    self._save(step - 1)
                break
            metrics, was_skipped = self._train_step(step, self._loader.start_step())
            self._checkpoints.uploads.poll()
            if self._is_prune_due and not was_skipped:
                self._prune(step - 1)  # only a good step shows that the last checkpoint is usable
            self._evaluate_and_log(step, metrics, was_skipped)
            may_pause = not was_skipped and step < self._plan.total_steps
            pauses = may_pause and self._comm.broadcast(should_pause())
            is_save_due |= self._is_due(run.save_strategy, run.save_steps, step)
            is_best = saves_best and self._best.step == step
            if pauses or is_best or (is_save_due and not was_skipped):
                is_save_due = False
                self._save(step)
            if pauses:
                return False
        self._finish()
        return True

    def _train_step(self, step: int, examples: list[Example]) -> tuple[Metrics, bool]:
        """Returns the step's metrics, and whether it was skipped."""
        started = time.perf_counter()
        seed_step(self._config.run.seed, step, self._comm.rank)
        result = self._trainer.train_step(examples, step, self._learning_rate(step))
        speed = {
            "tokens": result.tokens,
            "tokens_per_second": result.tokens / (time.perf_counter() - started),
        }
        if result.completions and self._comm.is_rank0:
            self._folder.append_completions(step, result.completions)
        was_skipped = self._check_skipped(step, result.updates)
        means = mean_of([update | self._stage.derive(update) for update in result.updates])
        return means | result.metrics | speed, was_skipped

    def _check_skipped(self, step: int, updates: Sequence[Metrics]) -> bool:
        """Whether the engine skipped an update that was not finite. Too many in a row raise."""
        failed = next((each for each in updates if not math.isfinite(each["grad_norm"])), None)
        self._skips_in_a_row = self._skips_in_a_row + 1 if failed else 0
        if not failed:
            return False
        is_loss = not math.isfinite(failed["loss"])
        cause = f"The loss is {failed['loss']}" if is_loss else "The gradient is not finite"
        rows = some_of(self._row_places(), "; ", 8)
        log.warning("%s at step %d, so it is skipped. Its rows: %s.", cause, step, rows)
        is_scaling = self._learner.hardware.dtype == torch.float16 and not is_loss
        limit = _MAX_SKIPS_WHILE_SCALING if is_scaling else _MAX_SKIPS_IN_A_ROW
        if self._skips_in_a_row >= min(limit, self._plan.total_steps):
            raise UserError(
                f"{cause} at step {step}, and {self._skips_in_a_row} steps in a row were skipped, "
                f"so the run stops. {_DIVERGENCE_ADVICE}"
            )
        return True

    def _evaluate_and_log(self, step: int, metrics: Metrics, was_skipped: bool) -> None:
        settings, run, rows = self._config.evaluation, self._config.run, self._loader.current
        is_last, interval = step == self._plan.total_steps, settings.eval_steps
        is_eval_due = self._is_due("steps", interval, step) if interval else rows.ends_epoch
        evaluates = self._evaluates and (is_eval_due or is_last)
        exact: Record = self._evaluator.metrics() if evaluates else {}
        if was_skipped:
            exact["skipped_rows"] = self._row_places()
        logs = bool(exact) or is_last or self._is_due(run.logging_strategy, run.logging_steps, step)
        exact["lr"] = self._learning_rate(step)
        self._best.update(self._logger.add(step, rows.epoch, metrics, exact, logs))

    def _evaluate_after_all(self, step: int) -> bool:
        """Evaluates a logged step that has turned out to be the last. True if it is a new best."""
        if not self._evaluates or any(name.startswith("eval_") for name in self._logger.last):
            return False
        self._best.update(self._logger.amend(self._evaluator.metrics()))
        return self._best.step == step

    @property
    def _evaluates(self) -> bool:
        settings = self._config.evaluation
        return settings.has_rows and bool(settings.do_eval is not False or settings.eval_steps)

    def _start(self) -> None:
        plan, evaluation = self._plan, self._config.evaluation
        if plan.checkpoint and plan.steps_done:
            self._restore(self._checkpoints.load(plan.checkpoint))
            return
        if plan.checkpoint:
            self._checkpoints.load(plan.checkpoint, weights_only=True)
        else:
            self._learner.init_optimizer_state()
        if evaluation.eval_on_start or not evaluation.do_train:
            self._best.update(self._logger.add(0, 0.0, {}, self._evaluator.metrics(), logs=True))

    def _finish(self) -> None:
        settings, best = self._config.evaluation, self._best
        if settings.load_best_model_at_end and best.record and best.step:
            log.info("The best evaluated step was %d, so that model is saved.", best.step)
            self._checkpoints.load(self._folder.checkpoint(best.step))
            if self._comm.is_rank0:
                found = {k: v for k, v in best.record.items() if k.startswith("eval_")}
                self._folder.write_json(EVAL_FILE, found | {"best_step": best.step})
        if settings.do_train and not self._learner.is_finite():
            raise UserError(
                f"The model's output is no longer finite, so it is not saved. {_DIVERGENCE_ADVICE}"
            )
        if settings.do_train:
            self._checkpoints.save_model()
        if settings.do_predict and not self._config.predicts_text:
            self._evaluator.write_predictions(self._folder)
        self._prune(self._plan.total_steps)
        self._folder.flush()

    def _save(self, step: int) -> None:
        state = {
            "step": step,
            "batches": self._loader.taken,
            "feed": self._trainer.state_dict(),  # the key is part of the stored format
            "unlogged": self._logger.unlogged,
        }
        self._checkpoints.save(state)
        self._is_prune_due = True

    def _restore(self, state: State) -> None:
        self._loader.taken = state["batches"]
        self._trainer.load_state_dict(state["feed"])
        self._logger.unlogged.extend(state["unlogged"])
        if self._comm.is_rank0:
            self._folder.replace_log(without_secrets(state["log"].decode()).encode())
        for record in map(json.loads, state["log"].splitlines()):
            if record["current_steps"] > self._plan.first_step:  # its checkpoint is in this folder
                self._best.update(record)

    def _prune(self, step: int) -> None:
        """Delete the checkpoints beyond `save_total_limit`."""
        self._is_prune_due = False
        if limit := self._config.run.save_total_limit:
            self._checkpoints.prune(limit, step, self._best.step)

    def _is_due(self, strategy: str, interval: float, step: int) -> bool:
        ends_epoch = self._loader.current.ends_epoch
        return is_due(strategy, interval, step, self._plan.total_steps, ends_epoch)

    def _row_places(self) -> list[str]:
        """The file and line of each row of the current step."""
        return list(dict.fromkeys(example.place for example in self._loader.current.examples))


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout then depends on no earlier step, so a resumed run repeats an unbroken one."""
    torch.manual_seed(hash((seed, step, rank)))


def is_due(strategy: str, interval: float, step: int, total_steps: int, ends_epoch: bool) -> bool:
    """Whether logging, evaluating or saving with this strategy falls on this step."""
    if strategy == "steps":
        return step % in_steps(interval, total_steps) == 0
    return strategy == "epoch" and ends_epoch


def lr_schedule(settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """The learning rate of each step, counted from 1. It has no state for a checkpoint to keep."""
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
