"""`callbacks`: the user's functions, which the driver calls with each logged record."""

import inspect
import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from raytune_llm.config.objects import current_objects, is_object
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.console import undiverted
from raytune_llm.errors import UserError
from raytune_llm.training.run_folder import Record
from raytune_llm.user_code import UserFunction, users_traceback

log = logging.getLogger(__name__)

_STOP = "stop"


class StopRequested(Exception):
    """The run is to end after this step, as if it were the last."""


class Callbacks:
    def __init__(self, config: TrainConfig) -> None:
        self._functions = {name: _load(name) for name in config.reports.callbacks}
        self._seen: set[int] = set()
        self._stop_step: int | None = None
        self._has_warned = False

    @property
    def wants_stop(self) -> bool:
        return self._stop_step is not None

    def __call__(self, record: Record) -> None:
        """Raises StopRequested, or a UserError if one fails. Each step is passed on only once."""
        if not (record["logged"] and self._functions):
            return
        step, errors = record["current_steps"], []
        if step not in self._seen:  # a restart repeats steps
            self._seen.add(step)
            line = {k: v for k, v in record.items() if k not in ("logged", "loop_seconds")}
            errors = [error for name in self._functions if (error := self._call(name, line))]
        stops = self._stop_step is not None and step >= self._stop_step
        if errors and not (stops or step == record["total_steps"]):
            raise UserError("\n".join(errors))
        for error in errors:  # there is no step left to save, so the run may as well finish
            log.warning("%s", error)
        if stops:
            raise StopRequested

    def _call(self, name: str, record: Record) -> str | None:
        """Returns its error, if it has one."""
        try:
            with undiverted():
                result = self._functions[name](deepcopy(record))
        except (Exception, SystemExit) as error:
            return f"{name} failed.\n{users_traceback(error)}"
        # Not any true value: a lambda returns that of its last call, such as a bar's `update`.
        if isinstance(result, str) and result == _STOP:
            log.info("%s stops the run at step %d.", name, record["current_steps"])
            self._stop_step = record["current_steps"]
        elif type(result).__name__ == "bool" and result and not self._has_warned:
            log.warning('%s returned True. To stop the run, return "%s".', name, _STOP)
            self._has_warned = True
        return None


def _load(name: str) -> Callable[[Record], Any]:
    """An object is not pickled, so it may hold a widget or a lock, and keeps what it collects."""
    if is_object(name):
        function = current_objects(name).by_name[name]
        try:
            function = function() if isinstance(function, type) else function
        except Exception as error:
            raise UserError(f"{name} failed.\n{users_traceback(error)}") from None
    else:
        function = UserFunction.find(name).get()
    if not _takes_a_record(function):
        raise UserError(f"{name} must be a function of one argument, the record, and not async.")
    return function


def _takes_a_record(function: Any) -> bool:
    try:
        inspect.signature(function).bind({})
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        return True
    return not any(map(inspect.iscoroutinefunction, (function, function.__call__)))
