"""What the user sees while a job runs. Everything else that gets printed goes to a log file."""

import errno
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO, cast

from tqdm import tqdm

from raytune_llm.errors import UserError, first_line, redact, with_disk_advice

_SHOWN = ("loss", "reward", "kl", "accuracy", "rewards/margins", "perplexity")
_SECONDS_BETWEEN_COUNTS = 30


# A row's text must not move the cursor or change the colours.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class _Closable:
    """A stream that discards writes once its reader is gone, as after `| head`, so work goes on."""

    stream: TextIO

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._discarding_once_closed():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_once_closed():
            self.stream.flush()

    @contextmanager
    def _discarding_once_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (isinstance(error, ConnectionError) or error.errno == errno.EIO):
                raise
            # Otherwise its buffer would fail again, when it is closed or when Python exits.
            with suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


def _closable(stream: TextIO) -> TextIO:
    return stream if isinstance(stream, _Closable) else cast(TextIO, _Closable(stream))


@contextmanager
def closable_output() -> Iterator[None]:
    """Keeps the program running if the reader of standard output or error goes away."""
    out, err = _closable(sys.stdout), _closable(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


class _Terminal:
    """Where standard output and error led before they were diverted."""

    diverted: tuple[TextIO, TextIO] | None = None

    @classmethod
    def streams(cls) -> tuple[TextIO, TextIO]:
        out, err = cls.diverted or (sys.stdout, sys.stderr)
        return _closable(out), _closable(err)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        out, err = _Terminal.streams()
        is_warning = record.levelno >= logging.WARNING
        stream = err if is_warning else out
        text = "warning: " * is_warning + redact(record.getMessage())
        if is_warning and _Terminal.diverted:
            _to_log_file(text)
        encoding = stream.encoding or "utf-8"
        with tqdm.external_write_mode(file=out):
            print(str(text.encode(encoding, "backslashreplace"), encoding), file=stream, flush=True)


def _to_log_file(text: str) -> None:
    """While output is diverted. A full disk must not keep the text from the terminal."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def describe_ending(error: BaseException) -> str:
    """The last message of a command that this has ended, without credentials."""
    if isinstance(error, UserError):
        text = f"error: {error}"
    elif isinstance(error, OSError):
        cause = error.strerror or first_line(error)
        place = f": {error.filename}" if error.filename else ""
        text = f"error: {with_disk_advice(cause + place, error.errno)}"
    elif isinstance(error, Exception):
        text = "".join(traceback.format_exception(error)).rstrip()
    else:
        text = "Stopped."
    return redact(text)


def shows_colour() -> bool:
    can_show = _Terminal.streams()[0].isatty() or bool(os.environ.get("FORCE_COLOR"))
    return can_show and not os.environ.get("NO_COLOR")


def show_messages() -> None:
    """Print the package's log messages, unless the application has given them a handler."""
    logger = logging.getLogger("raytune_llm")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


@contextmanager
def only_new_warnings(said: set[str]) -> Iterator[None]:
    """Shows only warnings, and only those that are not yet in `said`."""

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.getMessage() in said:
            return False
        said.add(record.getMessage())
        return True

    with ExitStack() as stack:
        for handler in logging.getLogger("raytune_llm").handlers[:1]:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


@contextmanager
def divert_output(path: Path) -> Iterator[None]:
    """Send file descriptors 1 and 2 to a file, for native code and child processes too.

    The user still sees our messages. The file also keeps the warnings among them, and any error
    that ends the block. It does not keep the others, which show rows of the data.
    """
    outer = _Terminal.diverted
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a"))
        out = stack.enter_context(_diverted(1, sys.stdout, file))
        err = stack.enter_context(_diverted(2, sys.stderr, file))
        stack.enter_context(redirect_stdout(sys.__stdout__))
        stack.enter_context(redirect_stderr(sys.__stderr__))
        stack.callback(setattr, _Terminal, "diverted", outer)
        _Terminal.diverted = outer or (out, err)
        try:
            yield
        except BaseException as error:
            _to_log_file(describe_ending(error))
            raise


@contextmanager
def undiverted() -> Iterator[None]:
    """Lets what the block prints reach the user."""
    out, err = _Terminal.streams()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


@contextmanager
def _diverted(descriptor: int, stream: TextIO, file: TextIO) -> Iterator[TextIO]:
    """Diverts one descriptor. Yields a stream that still reaches the user, even in a notebook."""
    native = sys.__stdout__ if descriptor == 1 else sys.__stderr__
    assert native is not None
    _closable(native).flush()
    with os.fdopen(os.dup(descriptor), "w", errors="backslashreplace") as earlier:
        os.dup2(file.fileno(), descriptor)
        try:
            yield earlier if _closable(stream) == _closable(native) else stream
        finally:
            with suppress(OSError):  # the file's disk may be full, which the user has to be told
                native.flush()
            os.dup2(earlier.fileno(), descriptor)


class Progress:
    """Training progress: a bar on a terminal, or else a line for each logged step."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._out = _Terminal.streams()[0]
        self._bar: tqdm | None = None

    def show(self, record: dict[str, Any]) -> None:
        step, total = record["current_steps"], record["total_steps"]
        if step:
            self._show_training(step, total, record)
        names = (f"eval_{key}" for key in _SHOWN)
        if found := [f"{name} {_formatted(record[name])}" for name in names if name in record]:
            self._write(f"{self._stage} {step}/{total}: {', '.join(found)}")

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _show_training(self, step: int, total: int, record: dict[str, Any]) -> None:
        status = ", ".join(
            [
                *(f"{key} {record[key]:.4g}" for key in _SHOWN if key in record),
                f"{record['tokens_per_second']:,.0f} tokens/s",
                f"{record['remaining_time']} left",
            ]
        )
        if self._out.isatty():
            layout = "{desc} {n}/{total} |{bar}|{postfix}"
            self._bar = self._bar or tqdm(
                desc=self._stage, total=total, file=self._out, bar_format=layout, dynamic_ncols=True
            )
            self._bar.n = step
            self._bar.set_postfix_str(status)
        elif record["logged"]:
            self._write(f"{self._stage} {step}/{total}: {status}")

    def _write(self, line: str) -> None:
        tqdm.write(line, file=self._out)
        self._out.flush()


class Counted(AbstractContextManager["Counted"]):
    """Progress of work whose total is unknown: a counter on a terminal, or else a few lines."""

    def __init__(self, unit: str) -> None:
        self._out, self._unit = _Terminal.streams()[0], unit
        self._bar = tqdm(unit=f" {unit}", file=self._out) if self._out.isatty() else None
        self._count = self._written = 0
        self._started = self._written_at = time.monotonic()

    def add(self, count: int) -> None:
        self._count += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._written_at >= _SECONDS_BETWEEN_COUNTS:
            self._write()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._count > self._written:
            self._write()

    def _write(self) -> None:
        self._written, self._written_at = self._count, time.monotonic()
        seconds = self._written_at - self._started
        print(f"{self._count:,} {self._unit} in {seconds:.0f} s", file=self._out, flush=True)


@contextmanager
def live_table() -> Iterator[Callable[[list[str]], None]]:
    """Yields a function that redraws some lines in place. They show only on a terminal."""
    out, bars = _Terminal.streams()[0], list[tqdm]()

    def show(lines: list[str]) -> None:
        while len(bars) < len(lines):
            bars.append(tqdm(file=out, bar_format="{desc}", leave=False, disable=None))
        for bar, line in zip_longest(bars, lines, fillvalue=""):
            cast(tqdm, bar).set_description_str(line)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


def _formatted(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def printable(text: str) -> str:
    """The text with its control characters escaped."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
