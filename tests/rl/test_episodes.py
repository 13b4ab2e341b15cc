"""Episodes side by side: their independence, their faults, and what is left when they end."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from raytune_llm.config.online import TurnSettings
from raytune_llm.data.groups import Example
from raytune_llm.environments.capacity import concurrent_episodes
from raytune_llm.environments.host import Host
from raytune_llm.environments.processes import Timeout
from raytune_llm.environments.tools import Toolbox
from raytune_llm.rewards.trajectory import Trajectory
from raytune_llm.rl.episodes import Episodes
from raytune_llm.user_code import UserFunction

CODE = """
import ctypes, os, random, subprocess, time
from pathlib import Path

HERE = Path(__file__).parent
with (HERE / "loads").open("a") as file:
    file.write("x")

class Shell:
    def reset(self):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (HERE / "pids").write_text(f"{os.getpid()} {child.pid}")

    def run(self, code):
        return eval(code)

    def close(self):
        (HERE / "closed").touch()

class Plain:
    def reset(self):
        pass

    def run(self, code):
        return eval(code)
"""


def start(folder, environment, concurrency=8, source=CODE, **settings):
    """Each episode's tool evaluates its row's `code`, and the result is the trajectory's text."""
    (file := Path(folder, "mine.py")).write_text(source)
    reference = f"{file}:{environment}"
    toolbox = Toolbox((), reference, 30)

    async def play(episode):
        call, trajectory = episode.process.call, episode.trajectory
        await call(partial(toolbox.reset, None, {}, []), "reset")
        for code in trajectory.example.columns["code"]:
            calls = [{"function": {"name": "run", "arguments": {"code": code}}}]
            timeout = Timeout(settings.get("tool_timeout", 30), "tool_timeout")
            (result,) = await call(partial(toolbox.call, calls, 100), "A tool", timeout)
            trajectory.text = result.content

    player, functions = SimpleNamespace(play=play, code=[reference]), UserFunction.find(reference)
    return Episodes(player, None, {reference: functions}, TurnSettings(**settings), concurrency)


def played(episodes, *codes):
    group = [Trajectory(Example([], columns={"code": code})) for code in codes]
    episodes.play([group], [list(range(len(group)))], 1, 0)
    return group


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(folder):
    for pid in map(int, (folder / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_an_episode_that_waits_holds_up_no_other(tmp_path):
    """The first episode's first turn ends only after the second's third has begun."""
    waits = "[time.sleep(0.01) for _ in iter((HERE / 'third').exists, True)] and 0 or 'released'"
    with closing(start(tmp_path, "Plain")) as episodes:
        first, _ = played(episodes, [waits], ["1", "2", "(HERE / 'third').touch()"])
    assert (first.text, first.failure) == ("released", None)
    assert (tmp_path / "loads").read_text() == "x"


BACKGROUND = """
import asyncio

class Pinged(Plain):
    async def reset(self):
        self.task = asyncio.create_task(self._answer())

    async def _answer(self):
        while not (HERE / "ping").exists():
            await asyncio.sleep(0.01)
        (HERE / "pong").touch()
"""


def test_an_environments_background_task_runs_between_calls(tmp_path):
    with closing(start(tmp_path, "Pinged", source=CODE + BACKGROUND)) as episodes:
        assert played(episodes, ["1"])[0].text == "1"
        (tmp_path / "ping").touch()
        wait_until((tmp_path / "pong").exists)


@pytest.mark.parametrize(
    ("value", "is_parts"),
    [
        ([{"type": "text", "text": "a"}, {"type": "image", "image": "data:,"}], True),
        ([{"type": "image", "url": "data:,"}], True),
        ([{"type": "file", "path": "a.py"}], False),
        ([{"type": "text", "name": "owner"}], False),
        ([{"type": "image", "title": "A cat", "url": "cat.png"}], False),
    ],
)
def test_records_that_have_a_type_are_shown_as_text(value, is_parts):
    def listing():
        return value

    host = Host({"listing": SimpleNamespace(resolve=lambda: listing)})
    calls = [{"function": {"name": "listing", "arguments": {}}}]
    (result,) = Toolbox(("listing",), None, 30).call(calls, 100, host)
    assert result.content == (value if is_parts else str(value))


def test_the_number_of_processes_is_limited_and_changes_no_result(tmp_path):
    found = []
    for concurrency in (2, 6):
        with closing(start(tmp_path, "Plain", concurrency)) as episodes:
            group = played(episodes, *[["f'{os.getpid()} {random.random()}'"]] * 6)
        pids, draws = zip(*(each.text.split() for each in group), strict=True)
        assert (len(set(pids)), len(set(draws))) == (concurrency, 6)
        found.append(draws)
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("code", "settings", "cause", "kind"),
    [
        ("ctypes.string_at(0)", {}, "ended its process", "crash"),
        ("time.sleep(600)", {"tool_timeout": 0.5}, "`tool_timeout`", "timeout"),
        ("time.sleep(600)", {"episode_timeout": 3}, "`episode_timeout`", "timeout"),
    ],
)
def test_a_fault_leaves_nothing_running(tmp_path, code, settings, cause, kind):
    with closing(start(tmp_path, "Shell", 1, **settings)) as episodes:
        (failed,) = played(episodes, [code])
        assert cause in failed.failure and " in run" in failed.failure
        assert failed.metrics[f"episodes/{kind}_ratio"] == 1
        assert (tmp_path / "closed").exists() == (kind != "crash")
        wait_until(lambda: have_ended(tmp_path))
        assert [each.text for each in played(episodes, ["6 * 7"])] == ["42"]


@pytest.mark.exhaustive
def test_a_hang_that_ignores_sigterm_is_killed(tmp_path):
    code = "__import__('signal').signal(15, lambda *_: 0) and time.sleep(600)"
    with closing(start(tmp_path, "Shell", tool_timeout=0.5)) as episodes:
        assert "`tool_timeout`" in played(episodes, [code])[0].failure
        wait_until(lambda: have_ended(tmp_path))


HANGS = ["(HERE / 'began').touch() or time.sleep(600)"]


def test_a_run_that_stops_closes_its_environments(tmp_path):
    def play():
        with suppress(BaseException):
            played(episodes, HANGS)

    with closing(start(tmp_path, "Shell")) as episodes:
        threading.Thread(target=play).start()
        wait_until((tmp_path / "began").exists)
    assert (tmp_path / "closed").exists()
    wait_until(lambda: have_ended(tmp_path))


@pytest.mark.parametrize("with_server", [False, True])
def test_a_killed_worker_closes_its_environments(tmp_path, with_server):
    """Ray also kills the direct children of a worker that exits."""
    script = f"from {__name__} import *; played(start({str(tmp_path)!r}, 'Shell'), HANGS)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as worker:
        try:
            wait_until((tmp_path / "began").exists)
            for server in psutil.Process(worker.pid).children() * with_server:
                os.kill(server.pid, signal.SIGKILL)
        finally:
            worker.kill()
    wait_until(lambda: have_ended(tmp_path))
    assert (tmp_path / "closed").exists()


def test_a_connection_that_is_opened_on_import_is_not_shared(tmp_path):
    source = CODE + "\nimport socket\nOWNER, PAIR = os.getpid(), socket.socketpair()"
    with closing(start(tmp_path, "Plain", source=source)) as episodes:
        group = played(episodes, *[["OWNER == os.getpid()"]] * 2)
    assert [each.text for each in group] == ["True"] * 2


def test_it_plays_while_the_callers_event_loop_runs(tmp_path):
    async def in_notebook():
        with closing(start(tmp_path, "Plain")) as episodes:
            return played(episodes, ["1"])[0].text

    assert asyncio.run(in_notebook()) == "1"


def test_by_default_episodes_take_half_of_the_free_memory():
    gib = 2**30
    assert concurrent_episodes(64 * gib, 8, gib) == 4
    assert concurrent_episodes(8 * gib, 1, 0) == 64
    assert (concurrent_episodes(gib, 8, gib), concurrent_episodes(999 * gib, 1, 0)) == (1, 256)
