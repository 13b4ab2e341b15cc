"""`TrainingClient`: the learner's verbs, for a training loop of the user's own."""

import atexit
import logging
import math
import signal
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Protocol, Self

import numpy as np

from raytune_llm.client import saves
from raytune_llm.client.groups import (
    SAMPLER_LOG_PROBS,
    GroupChecker,
    SampledCompletion,
    has_log_probs,
    temperature_of,
)
from raytune_llm.client.losses import CrossEntropy, StageLoss, UserLoss, choose_loss
from raytune_llm.client.rows import RowEncoder
from raytune_llm.config.client import ClientConfig, load_client_config
from raytune_llm.config.inputs import read_file
from raytune_llm.config.objects import current_objects, objects_named
from raytune_llm.config.paths import output_path, user_folder
from raytune_llm.console import show_messages
from raytune_llm.data.groups import Group
from raytune_llm.errors import Refusal, UserError, WorkersLost
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.process import handled
from raytune_llm.storage.location import Location
from raytune_llm.training.images import settle_images
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.plan import Plan, plan_without_data
from raytune_llm.training.run_folder import is_complete

log = logging.getLogger(__name__)

Folder = str | PathLike[str]


class Workers(Protocol):
    def call(self, name: str, *arguments: Any) -> Any:
        """A method of `Session`. After any error but a `Refusal`, the next call has new workers."""

    def shut_down(self) -> None: ...


class TrainingClient:
    """A model in training on Ray workers. It takes the keys of `train`, and needs no dataset.

    Use it in a `with` block, or `close` it. One thread may call it at a time.
    """

    def __init__(self, config: Folder | None = None, /, **keys: Any) -> None:
        show_messages()
        with objects_named(keys) as keys:
            given, self._stage, loss_keys = load_client_config(read_file(config), keys)
            self._loss_keys = current_objects().restored(loss_keys)
        self._job = settle_images(prepare_job(given), {})
        assert isinstance(self._job.config, ClientConfig)
        self._config, self._plan = (
            self._job.config,
            plan_without_data(self._job.config, self._job.max_length),
        )
        self._rows = RowEncoder(self._job)
        self._progress = saves.Progress()
        self._sampled_at: set[float] = set()  # the temperatures, but for greedy decoding
        self._saved: tuple[Location, bool] | None = None  # and whether only its weights were taken
        self._must_load = False  # the workers are new, and lack what was saved
        self._unreported: WorkersLost | None = None

        run = self._config.run
        start = run.resume_from_checkpoint
        if start:
            saves.find_checkpoint(Location(str(start)), self._job)
        self._workers = self._connect(self._job, self._plan)
        self._close = weakref.finalize(self, self._workers.shut_down)
        atexit.register(self._close)  # after Ray's own, so that it runs first
        try:
            refusal = self._job.image_refusal or "the model takes no images."
            self._checker = GroupChecker(
                self._workers.call("vocabulary"),
                self._job.max_length,
                None if self._job.model.uses_towers else refusal,
            )
            if start:
                self.load(str(start), weights_only=run.resume_only_model)
        except BaseException:
            self.close()
            raise

    @property
    def step(self) -> int:
        """The calls of `optim_step` behind the present weights, also those before a `load`."""
        return self._progress.step

    def encode(self, row: Mapping[str, Any], stage: str | None = None) -> list[Group]:
        """A row's groups, as `stage` reads it: by default the client's, or else by its shape."""
        return self._rows.encode(row, stage or self._stage)

    def sample(
        self,
        prompts: Any,
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> list[Group]:
        """A group of `n` completions for each prompt, from the current weights.

        A prompt is a user's message, a list of messages, a row, a group or a list of token ids.
        Each completion also has `text`, `log_probs` and `is_truncated`.
        """
        own = self._config.rollout
        request = Request(
            [],
            _number("max_new_tokens", max_new_tokens, own.max_completion_length, 1, is_whole=True),
            _number("temperature", temperature, own.temperature, 0),
            _number("top_p", top_p, own.top_p, 1e-9, 1),
            _number("top_k", top_k, own.top_k, 0, is_whole=True),
            stop_ids=self._job.template.stop_ids,
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
        )
        if not all(isinstance(each, str) and each for each in request.stop):
            raise UserError("`stop` takes strings that are not empty.")
        request, n = (
            replace(request, tempered=not request.is_greedy),
            _number("n", n, 1, 1, is_whole=True),
        )
        prompts = self._prompts(prompts)
        random = np.random.default_rng([self._config.run.seed, self._progress.samples])
        requests = []
        for ids in prompts:
            most = min(request.max_new_tokens, self._job.max_length - len(ids))
            seeds = random.integers(2**63, size=n).tolist()
            requests.append(
                [replace(request, prompt=ids, max_new_tokens=most, seed=s) for s in seeds]
            )
        with _finishing_first():
            samples = self._call("sample", requests) if prompts else []
            self._progress.samples += 1
        if not request.is_greedy:
            self._sampled_at.add(request.temperature)
        return [
            Group(ids, [_completion(sample, request) for sample in each])
            for ids, each in zip(prompts, samples, strict=True)
        ]

    def forward(
        self, groups: Sequence[Group], *, reference: bool = False
    ) -> list[list[list[float]]]:
        """The log-prob of each scored token, by group and completion, without gradient.

        With `reference`, they are those of `ref_model`, or else of the client's first weights.
        """
        checked = [Group(each.prompt, each.completions) for each in self._checker.tokens(groups)]
        temperature = temperature_of(groups, self._config.rollout.temperature)
        with _finishing_first():
            return self._call("forward", checked, temperature, reference) if checked else []

    def forward_backward(
        self,
        groups: Sequence[Group],
        loss: str | Callable[..., Any] = "cross_entropy",
        **settings: Any,
    ) -> None:
        """Add the gradient of `loss` on these groups to that of the next `optim_step`.

        `settings` are the loss's keys of `train`, such as `epsilon` or `pref_beta`.
        """
        chosen = choose_loss(loss, settings, self._loss_keys, self._config)
        if not (checked := self._checker.for_loss(groups, chosen)):
            raise UserError("`forward_backward` needs at least one group.")
        if isinstance(chosen, CrossEntropy | StageLoss):
            temperature = None if isinstance(chosen, CrossEntropy) else 1.0
        elif isinstance(chosen, UserLoss) and not has_log_probs(checked[0]):
            temperature = temperature_of(groups, 0) or None
        else:
            temperature = temperature_of(groups, self._config.rollout.temperature, self._sampled_at)
        with _finishing_first():
            self._call("forward_backward", checked, chosen, temperature, self.step + 1)

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Divide the gradient by the count over all its calls, clip it, and update the weights.

        Returns the mean `loss`, the loss's own metrics, and `grad_norm` before clipping.
        """
        rate = _number("learning_rate", learning_rate, self._config.optimizer.learning_rate, 0)
        with _finishing_first():
            metrics: dict[str, float] = self._call("optim_step", rate)
            self._progress.step += 1
            finite = {
                key: value if math.isfinite(value) else None for key, value in metrics.items()
            }
            record: dict[str, Any] = {"current_steps": self.step, **finite, "lr": rate}
            if finite["grad_norm"] is None:
                log.warning("The gradient is not finite at step %d, so it is skipped.", self.step)
                record["skipped_rows"] = []
            self._progress.records.append(record)
        return metrics

    def save(self, folder: Folder | None = None, *, overwrite: bool = False) -> str:
        """Write an output folder, by default `output_dir`, with a checkpoint. Returns its name.

        It replaces this client's earlier model there. To replace another run needs `overwrite`.
        """
        run = self._config.run
        run = replace(
            run,
            output_dir=output_path("folder", fspath(folder)) if folder else run.output_dir,
            overwrite_output_dir=overwrite or run.overwrite_output_dir,
        )
        job = replace(self._job, config=replace(self._config, run=run))

        def on_saved(checkpoint: Location) -> None:
            self._saved = checkpoint, False

        self._require_open()
        with _finishing_first():
            saves.save(job, self._plan, self._progress, self._call, on_saved)
        return str(run.output_dir)

    def load(self, folder: Folder, *, weights_only: bool = False) -> None:
        """Restore the weights, the optimiser and `step` from an output folder or a checkpoint."""
        found = saves.find_checkpoint(Location(user_folder(fspath(folder))), self._job)
        progress = saves.Progress.of(found)
        with _finishing_first():
            self._call("load", found.location, weights_only)
            self._saved = found.location, weights_only
            self._progress = saves.Progress() if weights_only else progress

    def close(self) -> None:
        """Free the workers. What has not been saved is lost."""
        atexit.unregister(self._close)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, job: Job, plan: Plan) -> Workers:
        from raytune_llm.cluster.client import ClientWorkers

        return ClientWorkers(job, plan)

    def _prompts(self, given: Any) -> list[list[int]]:
        listed = [given] if isinstance(given, str | Mapping | Group) else list(given)
        if any(isinstance(each, Mapping) and "role" in each for each in listed):
            listed = [listed]  # one conversation
        found = []
        for number, each in enumerate(listed):
            try:
                found.append(self._checker.ids(self._rows.prompt(each), "prompt"))
                if len(found[-1]) >= self._job.max_length:
                    raise UserError("it leaves no room for a completion. Raise `cutoff_len`.")
            except UserError as error:
                raise UserError(f"Prompt {number}: {error}") from None
        return found

    def _require_open(self) -> None:
        if not self._close.alive:
            raise UserError("This TrainingClient is closed. Make a new one, and `load` a save.")

    def _call(self, name: str, *arguments: Any) -> Any:
        self._require_open()
        if lost := self._unreported:
            self._unreported = None
            raise lost
        try:
            if self._must_load and self._saved and name != "load":
                self._workers.call("load", *self._saved)
                self._must_load = False
            reply = self._workers.call(name, *arguments)
        except Refusal:
            raise
        except WorkersLost as error:
            raise self._go_back(str(error)) from error.__cause__
        except KeyboardInterrupt:  # the next call must not go on as if nothing had been lost
            self._unreported = self._go_back("A call was interrupted, which ended the workers.")
            raise
        except BaseException:
            self.close()
            raise
        self._must_load = False
        return reply

    def _go_back(self, cause: str) -> WorkersLost:
        """To the last `save` or `load`. The new workers load it at the next call."""
        before, self._must_load = self.step, True
        self._progress, state = (
            saves.Progress(self._progress.run_id),
            "the weights that it began with",
        )
        if self._saved and not is_complete(self._saved[0]):
            cause, self._saved = f"{cause} {self._saved[0]} is no longer complete.", None
        if self._saved:
            location, weights_only = self._saved
            state = f"the weights {'' if weights_only else 'and the optimiser '}of {location}"
            if not weights_only:
                checkpoint = saves.find_checkpoint(location, self._job)
                self._progress = saves.Progress.of(checkpoint)
        return WorkersLost(
            f"{cause}\nThe client has gone back from step {before} to step {self.step}: {state}. "
            "Any gradient that was waiting is lost too. The next call goes on from there."
        )


def _completion(sample: Sample, request: Request) -> SampledCompletion:
    return SampledCompletion(
        sample.ids,
        [1.0] * len(sample.ids),
        {SAMPLER_LOG_PROBS: sample.log_probs},
        text=sample.text,
        is_truncated=not sample.stopped,
        temperature=request.temperature if request.tempered else 1.0,
    )


def _number(
    name: str,
    given: Any,
    default: Any,
    least: float,
    most: float = math.inf,
    is_whole: bool = False,
) -> Any:
    value = default if given is None else given
    is_number = isinstance(value, Integral if is_whole else Real)
    if not (is_number and least <= value <= most and math.isfinite(value)):
        kind = "a whole number" if is_whole else "a number"
        limit = f"above 0, up to {most:g}" if most < math.inf else f"from {least:g} up"
        raise UserError(f"`{name}` cannot be {value!r}. Give {kind} {limit}.")
    return int(value) if is_whole else float(value)


@contextmanager
def _finishing_first() -> Iterator[None]:
    """Ctrl-C takes effect after the block, so that a notebook's client keeps its state."""
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True
        log.info("Stopping after this call. Ctrl-C again stops at once, and loses what is unsaved.")

    with handled(signal.SIGINT, interrupt):
        yield
    if is_interrupted:
        raise KeyboardInterrupt
