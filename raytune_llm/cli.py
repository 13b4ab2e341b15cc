"""The `raytune-llm` command, and the scripts in jobs/."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NoReturn

from raytune_llm import examples
from raytune_llm.api import (
    evaluate_configs,
    export_config,
    infer_config,
    output_in_a_temporary_log,
    preview_config,
    run_config,
    serve_config,
    sweep,
)
from raytune_llm.config.commands import UiConfig
from raytune_llm.config.conformance import read_conformance
from raytune_llm.config.inputs import Keys, merge, read_arguments, read_file
from raytune_llm.config.load import (
    load_eval_configs,
    load_export_config,
    load_infer_config,
    load_serve_config,
    load_train_config,
)
from raytune_llm.config.parse import as_choice, parse
from raytune_llm.config.syntax import shown
from raytune_llm.console import closable_output, describe_ending, show_messages
from raytune_llm.errors import UserError
from raytune_llm.help import asks_for_help, describe, overview
from raytune_llm.process import Terminated, handled, sigterm_as_ctrl_c
from raytune_llm.serving.network import require_api_key, with_api_key

log = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with _exit_statuses():
        if asks_for_help([command]):
            print(overview())
        elif command == "--version":
            print("raytune-llm", metadata.version("raytune-llm"))
        elif command in _COMMANDS and asks_for_help(rest):
            print(describe(command, rest))
        elif command in _COMMANDS:
            with _signals_for(command):
                _COMMANDS[command](rest)
        else:
            raise UserError(f"Unknown command `{command}`. Choose one of: {', '.join(_COMMANDS)}.")


def run_job(stage: str, example: Keys | None = None) -> None:
    """`raytune-llm train` with the stage set. Without a config file, flags override `example`."""
    with _exit_statuses(), _signals_for("train"):
        if asks_for_help(sys.argv[1:]):
            print(describe("train", sys.argv[1:], stage))
        else:
            _train(sys.argv[1:], stage, example)


def _train(arguments: Sequence[str], stage: str | None = None, example: Keys | None = None) -> None:
    path, flags = read_arguments(arguments)
    keys = read_file(path) if path else example or {}
    if stage:
        if (given := as_choice("stage", flags.get("stage", keys.get("stage", stage)))) != stage:
            raise UserError(
                f"This script runs {stage}, and `stage` is {shown(given)}. Use its own script."
            )
        flags["stage"] = stage
    config = load_train_config(keys, flags)
    if example and not path:
        taken = "".join(f"\n  {key}: {value}" for key, value in keys.items() if key not in flags)
        log.info("No config file was given, so these come from the bundled example:%s", taken)
    run_config(config)


def _sweep(arguments: Sequence[str]) -> None:
    path, flags = read_arguments(arguments)
    sweep(path, **flags)


def _check(arguments: Sequence[str]) -> None:
    path, flags = read_arguments(arguments)
    if not isinstance(dump := flags.pop("dump", None), str | None):
        raise UserError("`--dump` needs the name of one file.")
    if not isinstance(cluster := flags.pop("cluster", None), str | None):
        raise UserError("`--cluster` needs GPUs such as 4x24, or the name of one file.")
    config = load_train_config(read_file(path), flags)
    gc.set_threshold(100_000)  # `check` is mostly imports, which leave little to collect
    preview_config(config, dump, cluster)


def _conformance(arguments: Sequence[str]) -> None:
    config = read_conformance(arguments)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # it compares in float32, in forked processes
    if not config.conformance.model_name_or_path:
        os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the hub

    from raytune_llm.conformance.command import run_conformance

    if any(outcome.is_fault for outcome in run_conformance(config).values()):
        sys.exit(1)


def _eval(arguments: Sequence[str]) -> None:
    evaluate_configs(load_eval_configs(*_layers(arguments)))


def _export(arguments: Sequence[str]) -> None:
    export_config(load_export_config(*_layers(arguments)))


def _infer(arguments: Sequence[str]) -> None:
    infer_config(load_infer_config(*_layers(arguments)))


def _serve(arguments: Sequence[str]) -> None:
    config = load_serve_config(*_with_example(*_layers(arguments)))
    config = with_api_key(config, os.environ)
    require_api_key(config.api.host, config.api.api_key)
    serve_config(config)


def _chat(arguments: Sequence[str]) -> None:
    config = load_serve_config(*_with_example(*_layers(arguments)))

    from raytune_llm.terminal import converse

    converse(config)


def _ui(arguments: Sequence[str]) -> None:
    settings = parse(UiConfig, merge(*_layers(arguments))).ui
    if not find_spec("gradio"):
        raise UserError('The UI needs Gradio: pip install "raytune-llm[ui]"')
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with output_in_a_temporary_log():
        from raytune_llm.ui.app import run_ui

        run_ui(settings)


def _layers(arguments: Sequence[str]) -> tuple[Keys, Keys]:
    """The file's keys, and the flags."""
    path, flags = read_arguments(arguments)
    return read_file(path), flags


def _with_example(keys: Keys, flags: Keys) -> tuple[Keys, Keys]:
    if not keys and "model_name_or_path" not in flags:
        log.info("No model was named, so this is %s.", path := examples.serve_config())
        keys = read_file(path)
    return keys, flags


def _demo(arguments: Sequence[str]) -> None:
    path, flags = read_arguments(arguments)

    from raytune_llm.demo import run_demo

    run_demo(read_file(path) | flags)


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "chat": _chat,
    "check": _check,
    "conformance": _conformance,
    "demo": _demo,
    "eval": _eval,
    "export": _export,
    "infer": _infer,
    "serve": _serve,
    "sweep": _sweep,
    "train": _train,
    "ui": _ui,
}


@contextmanager
def _signals_for(command: str) -> Iterator[None]:
    with ExitStack() as stack:
        if command != "chat":  # there, Ctrl-C only interrupts a response
            stack.enter_context(sigterm_as_ctrl_c())
        if command not in ("chat", "check", "serve"):  # which have no work to lose
            stack.enter_context(handled(signal.SIGHUP, signal.SIG_IGN))  # its terminal may close
        yield


@contextmanager
def _exit_statuses() -> Iterator[None]:
    """Turns an exception into a message and an exit status: 2 for a user's mistake."""
    show_messages()
    with closable_output():
        try:
            yield
            sys.stdout.flush()
        except (UserError, OSError) as error:
            _exit(2, error)
        except KeyboardInterrupt as error:
            _exit(130, error)
        except Terminated as error:
            _exit(error.code, error)
        except Exception as error:  # Python's own traceback would show any credentials
            _exit(1, error)


def _exit(status: Any, error: BaseException) -> NoReturn:
    print(describe_ending(error), file=sys.stderr)
    sys.exit(status)
