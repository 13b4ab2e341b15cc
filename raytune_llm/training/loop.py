"""The training loop. Every stage runs through it, on every worker."""

import json
import logging
import time
from collections.abc import Callable

import torch

from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.groups import Example
from raytune_llm.data.stream import ExampleStream, StepRows
from raytune_llm.errors import UserError
from raytune_llm.models.saving import Saver
from raytune_llm.redaction import without_secrets
from raytune_llm.training.batches import Batches
from raytune_llm.training.best import Best
from raytune_llm.training.checkpoints import State, load_checkpoint, save_checkpoint, save_model
from raytune_llm.training.evaluator import Evaluator
from raytune_llm.training.journal import Journal, mean_of
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import EVAL_FILE, Record, RunFolder
from raytune_llm.training.schedule import is_due, rate_schedule
from raytune_llm.training.skips import ADVICE, Skips
from raytune_llm.training.stages import Stage

log = logging.getLogger(__name__)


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
        show: Callable[[Record], None],  # called on the first worker, after every step
    ) -> None:
        self._config, self._plan, self._stage, self._learner = config, plan, stage, learner
        self._saver, self._folder = saver, folder
        self._batches = Batches(rows, plan, learner.world)
        self._feed = stage.feed(learner, self._batches)
        self._evaluator = Evaluator(stage, learner, self._feed, rows)
        self._journal = Journal(plan, folder if learner.world.is_first else None, show)
        self._rate_of = rate_schedule(config.optimizer, plan.total_steps)
        self._skips = Skips(learner.hardware.dtype == torch.float16, plan.total_steps)
        self._best = Best(config.evaluation)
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
            pauses = may_pause and self._learner.world.broadcast(should_pause())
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
        if self._learner.world.is_first:
            self._folder.replace_log(without_secrets(state["log"].decode()).encode())
        for record in map(json.loads, state["log"].splitlines()):
            if record["current_steps"] > self._plan.first_step:  # its checkpoint is in this folder
                self._best.see(record)

    def _train(self, step: int, examples: list[Example]) -> tuple[Metrics, bool]:
        started = time.perf_counter()
        torch.manual_seed(hash((self._config.run.seed, step, self._learner.world.rank)))
        work = self._feed(examples, step)
        updates = [self._learner.update(groups, self._rate_of(step)) for groups in work.updates]
        speed = {
            "tokens": work.tokens,
            "tokens_per_second": work.tokens / (time.perf_counter() - started),
        }
        if work.answers and self._learner.world.is_first:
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
        if self._learner.world.is_first and (limit := self._config.run.save_total_limit):
            try:
                self._folder.keep_checkpoints(limit, step, also=self._best.step)
            except UserError as error:
                log.warning("Older checkpoints stay for now. %s", error)

    def _finish(self) -> None:
        settings, best = self._config.evaluation, self._best
        if settings.load_best_model_at_end and best.record and best.step:
            log.info("The best evaluated step was %d, so that model is saved.", best.step)
            self._learner.world.gather(None)  # it may be the one that is still being written
            load_checkpoint(self._learner, self._folder.checkpoint(best.step))
            if self._learner.world.is_first:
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
