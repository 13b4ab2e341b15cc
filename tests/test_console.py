import io
import logging
from unittest import mock

import pytest

from raytune_llm import UserError, console

STEP = {"total_steps": 4, "loss": 1.25, "tokens_per_second": 1234.0, "remaining_time": "0:00:09"}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_on(stream, monkeypatch):
    monkeypatch.setattr("sys.stdout", stream)
    progress = console.Progress("sft")
    progress.show(STEP | {"current_steps": 1, "logged": False})
    progress.show(STEP | {"current_steps": 2, "logged": True, "eval_loss": 2.5})
    progress.close()
    return stream.getvalue()


def test_a_terminal_gets_a_bar_that_redraws(monkeypatch):
    shown = shown_on(Terminal(), monkeypatch)
    assert "\rsft 1/4 |" in shown
    assert "loss 1.25, 1,234 tokens/s, 0:00:09 left" in shown.rpartition("\rsft 2/4 |")[2]


def test_a_log_gets_a_line_for_each_logged_step(monkeypatch):
    assert shown_on(io.StringIO(), monkeypatch).splitlines() == [
        "sft 2/4: loss 1.25, 1,234 tokens/s, 0:00:09 left",
        "sft 2/4: eval_loss 2.5",
    ]


def counted_on(stream, monkeypatch):
    """Five tables of 600 rows, of which each takes 20 s."""
    monkeypatch.setattr("sys.stdout", stream)
    monkeypatch.setattr(console, "time", clock := mock.Mock())
    clock.monotonic.return_value = 0
    with console.Counted("rows") as progress:
        for _ in range(5):
            clock.monotonic.return_value += 20
            progress.add(600)
    return stream.getvalue()


def test_a_terminal_gets_a_counter_that_redraws(monkeypatch):
    assert "\r3000 rows [" in counted_on(Terminal(), monkeypatch)


def test_a_log_gets_the_count_in_whole_lines_now_and_then(monkeypatch):
    shown = counted_on(io.StringIO(), monkeypatch)
    assert shown == "1,200 rows in 40 s\n2,400 rows in 80 s\n3,000 rows in 100 s\n"


def test_text_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    console.show_messages()
    logging.getLogger("raytune_llm").info("café")
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"


def test_a_message_has_no_credentials(capsys):
    console.show_messages()
    logging.getLogger("raytune_llm").warning("Reading %s", "https://host/rows.jsonl?token=hunter2")
    assert capsys.readouterr().err == "warning: Reading https://host/rows.jsonl?token=***\n"


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (UserError, "error: no s3://***@bucket"),
        (RuntimeError, "RuntimeError: no s3://***@bucket"),
        (KeyboardInterrupt, "Stopped."),
    ],
)
def test_the_log_file_keeps_warnings_and_the_ending(kind, ending, tmp_path, capsys):
    console.show_messages()
    log = logging.getLogger("raytune_llm")
    with pytest.raises(kind), console.divert_output(tmp_path / "ray.log"):
        log.info("a row of the data")
        log.warning("2 rows of %s are dropped.", "https://host/rows?token=hunter2")
        raise kind("no s3://KEY:hunter2@bucket")
    log.warning("afterwards")

    kept, warning = (tmp_path / "ray.log").read_text(), "warning: 2 rows of https://host/rows"
    assert kept.startswith(warning) and kept.endswith(f"\n{ending}\n")
    assert not any(each in kept for each in ("hunter2", "a row of the data", "afterwards"))
    assert capsys.readouterr().err.count(warning) == 1
