"""The restart policy, the restart loop and its monitor, with threads in place of a cluster."""

import logging
import queue
import signal
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayTaskError
from ray.train import ControllerError, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from torch.distributed import DistNetworkError

from raytune_llm import UserError
from raytune_llm.cluster import monitor, restarts
from raytune_llm.cluster.events import (
    Heartbeat,
    MicroBatchSize,
    RunCancelled,
    WorkerStarted,
    heartbeat_of,
)
from raytune_llm.cluster.failures import DriverDrained, RestartPolicy, describe_fault
from raytune_llm.cluster.monitor import StallDetector
from raytune_llm.cluster.restarts import RestartLoop
from raytune_llm.cluster.worker import TrainingData, WorkerSpec
from raytune_llm.config.load import load_train_config
from raytune_llm.errors import MicroBatchTooLarge, StorageOutage
from raytune_llm.models.budgets import NeedsCheckpointing
from raytune_llm.placement.layout import Placement
from raytune_llm.ray_compat import startup_timeout_error
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import locked, require_shared

LOST = WorkerHealthCheckFailedError("lost", ActorDiedError())
PEER = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")


@pytest.mark.parametrize(
    ("failures", "fault"),
    [
        ([PEER, LOST], "Worker 1 was lost."),
        ([PEER], "A worker was lost; the others cannot reach it."),
        ([RayTaskError("f", "", ConnectionError("gone"))], "The workers failed: gone"),
        ([PEER, StorageOutage("Cannot read x")], "The storage is down. Cannot read x."),
        ([DistNetworkError("Failed to recv")], "The workers failed: Failed to recv"),
        ([UserError("mine"), PEER], None),
        ([KeyError("a bug")], None),
        ([RayTaskError("f", "", ValueError("a bug in a replica"))], None),
    ],
)
def test_only_what_another_try_could_mend_is_a_fault(failures, fault):
    assert describe_fault(WorkerGroupError("", dict(enumerate(failures)))) == fault


def failed(*failures):
    return WorkerGroupError("", dict(enumerate(failures)))


def test_faults_are_counted_up_to_max_failures():
    policy = RestartPolicy(max_failures=2, micro_batch_tokens=8, advice="See the log.")
    policy.on_failure(failed(LOST))
    policy.on_failure(ActorDiedError())  # Ray Train's controller
    with pytest.raises(UserError, match=r"^Stuck.\nThat is fault 3, .* is 2. See the log.$"):
        policy.on_failure(failed(LOST), stall="Stuck.")
    endless = RestartPolicy(max_failures=-1, micro_batch_tokens=8)
    for _ in range(20):
        endless.on_failure(failed(LOST))


@pytest.mark.parametrize("cause", [UserError("mine"), KeyError("a bug"), RunCancelled()])
def test_what_a_restart_would_repeat_is_raised(cause):
    with pytest.raises(WorkerGroupError):
        RestartPolicy(max_failures=-1, micro_batch_tokens=8).on_failure(failed(cause))


def test_resources_that_another_job_took_first_are_no_fault():
    policy = RestartPolicy(max_failures=0, micro_batch_tokens=8)
    policy.on_failure(ControllerError(startup_timeout_error()(2)))
    assert policy.failures == 0


def test_lack_of_memory_halves_the_micro_batches_until_they_are_one_token():
    policy = RestartPolicy(max_failures=1, micro_batch_tokens=100)
    policy.on_failure(failed(MicroBatchTooLarge(9), PEER))
    assert (policy.micro_batch_tokens, policy.failures) == (4, 0)
    policy.on_failure(failed(WorkerHealthCheckFailedError("killed", OutOfMemoryError("full"))))
    assert (policy.micro_batch_tokens, policy.failures) == (2, 1)
    policy.on_failure(failed(MicroBatchTooLarge(50)))
    with pytest.raises(UserError, match="even in the smallest"):
        policy.on_failure(failed(MicroBatchTooLarge(50)))


@pytest.mark.parametrize(
    ("states", "named"),
    [
        (["waiting", "stuck"], "Worker 1 (pid 1) has been stuck at stuck"),
        (["waiting", "silent", "waiting"], "Worker 1 (pid 1) has sent no heartbeat"),
        (["stuck", "silent"], "Worker 1 (pid 1) has sent no heartbeat"),
        (["waiting", "waiting"], "Worker 0 (pid 0) has been stuck at waiting"),
        (["moving", "waiting"], None),
    ],
)
def test_the_worker_that_the_others_wait_for_is_named(states, named):
    stalls, found = StallDetector(timeout=10), []
    for now in range(14):
        for rank, state in enumerate(states):
            if state != "silent" or now < 3:
                stack = now if state in ("moving", "silent") else 0
                stalls.on_heartbeat(
                    Heartbeat(rank, f"pid {rank}", state, stack, state == "waiting"), now
                )
        found.append(stalls.find_stalled(now))
    first = next(filter(None, found), None)
    assert not any(found[:11]) and (first and first[1][: len(named)]) == named


def test_a_heartbeat_changes_only_when_its_thread_moves():
    first = heartbeat_of(threading.get_ident(), 0)
    assert heartbeat_of(threading.get_ident(), 0).stack_hash != first.stack_hash
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    time.sleep(0.05)
    first, second = (heartbeat_of(thread.ident, 0) for _ in range(2))
    stop.set()
    assert first == second and not first.in_collective


def test_a_worker_refuses_a_folder_that_is_not_the_one_that_the_driver_locked(tmp_path):
    with locked(Location(str(tmp_path / "driver"))) as token:
        require_shared(Location(str(tmp_path / "driver")), token)
        with pytest.raises(UserError, match=r"does not share .* must be a URI"):
            require_shared(Location(str(tmp_path / "elsewhere")), token)


class LocalQueue:
    def __init__(self):
        self._events, self.command = queue.SimpleQueue(), "continue"
        self.put_async = self._events.put

    def get(self, command, timeout):
        self.command = command
        time.sleep(0.002)
        return [self._events.get() for _ in range(self._events.qsize())]


@dataclass
class FakeJob:
    config: object


@dataclass
class FakePlan:
    steps_done: int = 0
    checkpoint: str | None = None


class FakeGroup:
    """One group of workers, as a test's script drives it. It saves at every second step."""

    def __init__(self, loop, spec):
        self._loop, self.spec, self.is_killed = loop, spec, False
        self.send = loop.queue.put_async
        self.send(WorkerStarted(0, self, placement_group=self, node=f"node {len(loop.groups)}"))

    def step(self, number):
        self._loop.saved = number - number % 2
        self.send({"current_steps": number})

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    @property
    def command(self):
        return self._loop.queue.command

    def wait_for(self, command):
        self.wait_until(lambda: self.command == command)

    def die_when_killed(self):
        self.wait_until(lambda: self.is_killed)
        raise failed(LOST)


class ScriptedLoop(RestartLoop):
    """Each group of workers is the next of the scripts."""

    def __init__(self, scripts, on_record=bool, **keys):
        self.scripts, self.groups, self.saved = list(scripts), [], 0
        config = load_train_config({"model_name_or_path": "m", "dataset": __file__}, keys)
        run = SimpleNamespace(
            folder=SimpleNamespace(location=Location("/run")),
            resume_hint="Resume it.",
            after_restart=lambda plan: FakePlan(self.saved, f"checkpoint-{self.saved}"),
        )
        spec = WorkerSpec(FakeJob(config), False, {}, None, None, None)
        super().__init__(run, spec, Placement(1, 1, {"CPU": 1}, {}), LocalQueue(), on_record)

    def count_workers(self):
        return 1

    def fit(self, spec, workers):
        self.groups.append(FakeGroup(self, spec))
        return self.scripts.pop(0)(self.groups[-1])

    def go(self):
        self.run_until_finished(TrainingData(FakePlan(), None))
        return self


@pytest.fixture
def draining(monkeypatch):
    """The nodes that are being drained. The nth group of workers runs on "node n"."""
    monkeypatch.setattr(monitor, "draining_nodes", (found := set()).copy)
    monkeypatch.setattr(monitor, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(monitor, "this_node", lambda: "head")
    return found


@pytest.fixture
def freed(monkeypatch, caplog, draining):
    """The placement groups that were removed."""
    caplog.set_level(logging.INFO, "raytune_llm")
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray, "kill", lambda group: setattr(group, "is_killed", True))
    monkeypatch.setattr(ray.util, "remove_placement_group", (found := []).append)
    return found


def finish(group):
    return True


def pause_after_a_step(group):
    group.step(2)
    group.wait_for("pause")
    return False


def test_after_a_lost_worker_new_ones_start_from_the_last_checkpoint(freed, caplog):
    def lose_a_worker(group):
        for number in (1, 2, 3):
            group.step(number)
        raise failed(PEER, LOST)

    loop = ScriptedLoop([lose_a_worker, finish], on_record=(shown := []).append).go()
    assert [record["current_steps"] for record in shown] == [1, 2, 3]
    assert [group.spec.data.plan.steps_done for group in loop.groups] == [0, 2]
    assert "Worker 1 was lost. Restarting (fault 1)." in caplog.text
    assert freed == loop.groups


def test_an_outage_that_outlasts_the_workers_is_waited_for_up_to_max_failures(freed):
    def loop_with(max_failures):
        down = StorageOutage("Cannot read x")
        loop = ScriptedLoop(
            [mock.Mock(side_effect=failed(down)), finish], max_failures=max_failures
        )
        loop.run.after_restart = mock.Mock(side_effect=[down, down, FakePlan(4)])
        return loop

    assert loop_with(3).go().groups[1].spec.data.plan.steps_done == 4
    with pytest.raises(UserError, match=r"storage is down.*\nThat is fault 3.* Resume it"):
        loop_with(2).go()


def test_after_lack_of_memory_new_workers_get_smaller_micro_batches(freed):
    def run_out(group):
        raise failed(MicroBatchTooLarge(300))

    loop = ScriptedLoop([run_out, finish], max_tokens_per_pass=400, max_failures=0).go()
    assert [group.spec.job.config.batch.max_tokens_per_pass for group in loop.groups] == [400, 150]


def test_after_rays_kill_the_micro_batches_are_half_of_what_the_workers_chose(freed):
    def run_out(group):
        group.send(MicroBatchSize(96))
        raise failed(WorkerHealthCheckFailedError("killed", OutOfMemoryError("full")))

    loop = ScriptedLoop([run_out, finish]).go()
    assert [group.spec.job.config.batch.max_tokens_per_pass for group in loop.groups] == [None, 48]


def test_checkpointing_that_we_left_off_is_turned_on_before_micro_batches_shrink(freed):
    def raising(error):
        return mock.Mock(side_effect=failed(PEER, error))

    scripts = [raising(NeedsCheckpointing()), raising(MicroBatchTooLarge(300)), finish]
    configs = [group.spec.job.config for group in ScriptedLoop(scripts, max_failures=0).go().groups]
    found = [
        (each.forward.gradient_checkpointing, each.batch.max_tokens_per_pass) for each in configs
    ]
    assert found == [(None, None), (True, None), (True, 150)]


def test_a_stalled_worker_is_named_killed_and_replaced(freed, caplog, monkeypatch):
    def stall(group):
        group.send(Heartbeat(0, "pid 7", "loss.py, line 1", 0, False))
        group.die_when_killed()

    monkeypatch.setattr(monitor, "StallDetector", lambda _: StallDetector(timeout=0.05))
    ScriptedLoop([stall, finish]).go()
    assert "Worker 0 (pid 7) has sent no heartbeat for 0.05 s. Restarting (fault 1)" in caplog.text


def test_room_for_more_workers_pauses_and_restarts_without_a_fault(freed, monkeypatch):
    request = mock.Mock(**{"granted.return_value": 1})
    monkeypatch.setattr(restarts, "ScaleUpRequest", lambda *_: request)
    monkeypatch.setattr(monitor, "_SCALE_UP_DELAY_SECONDS", 0)
    loop = ScriptedLoop([pause_after_a_step, finish], max_failures=0).go()
    assert loop.groups[1].spec.data.plan.steps_done == 2 and request.close.called


def test_a_drained_node_is_left_at_a_checkpoint_without_a_fault(freed, draining, caplog):
    def go_before_saving(group):
        group.wait_until(lambda: caplog.text.count("is being drained") == 2)
        raise failed(LOST)

    def ignore_the_other_nodes(group):
        time.sleep(0.1)
        return group.command == "continue"

    draining |= {"node 0", "node 1"}
    scripts = [pause_after_a_step, go_before_saving, ignore_the_other_nodes]
    loop = ScriptedLoop(scripts, max_failures=0).go()
    assert [group.spec.data.plan.steps_done for group in loop.groups] == [0, 2, 2]
    assert caplog.text.count("The node of worker 0 is being drained") == 2


def test_a_drained_driver_saves_a_checkpoint_and_stops(freed, draining, caplog):
    draining.add("head")
    with pytest.raises(DriverDrained):
        ScriptedLoop([pause_after_a_step]).go()
    assert "Saved checkpoint-2. Resume it." in caplog.text


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore the signal."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, earlier)


def test_ctrl_c_saves_a_checkpoint_first(freed, ctrl_c, caplog):
    with pytest.raises(KeyboardInterrupt):
        (loop := ScriptedLoop([pause_after_a_step], on_record=ctrl_c)).go()
    assert "Saved checkpoint-2. Resume it." in caplog.text and not loop.groups[0].is_killed


def test_a_second_ctrl_c_kills_the_workers(freed, ctrl_c, caplog):
    def never_save(group):
        pause_after_a_step(group)
        ctrl_c()
        group.die_when_killed()

    with pytest.raises(KeyboardInterrupt):
        (loop := ScriptedLoop([never_save], on_record=ctrl_c)).go()
    assert loop.groups[0].is_killed and freed == loop.groups and "Saved" not in caplog.text


def test_an_error_on_the_driver_saves_a_checkpoint_and_is_raised(freed, caplog):
    with pytest.raises(ZeroDivisionError):
        ScriptedLoop([pause_after_a_step], on_record=lambda _: 1 / 0).go()
    assert "Saved checkpoint-2." in caplog.text


def test_a_cancelled_run_is_not_restarted(freed):
    def obey(group):
        group.step(1)
        group.wait_for("cancel")
        raise failed(RunCancelled(), PEER)

    with pytest.raises(WorkerGroupError):
        ScriptedLoop([obey], on_record=mock.Mock(side_effect=RunCancelled)).go()


def test_workers_that_started_early_are_killed_if_the_data_turns_out_bad(freed):
    loop = ScriptedLoop([FakeGroup.die_when_killed])
    loop.start()
    loop.close()
    assert loop.groups[0].spec.data is None and loop.groups[0].is_killed


def test_a_fit_that_outlives_its_group_makes_no_further_call_to_ray(freed, monkeypatch):
    """After `ray.shutdown`, such a call would start a cluster with Ray's defaults."""
    monkeypatch.setattr(monitor, "_ABORT_SECONDS", 0)
    threads, may_return = queue.SimpleQueue(), threading.Event()

    def hang(group):
        threads.put(threading.current_thread())
        return may_return.wait(30)

    loop = ScriptedLoop([hang])
    loop.start()
    thread = threads.get(timeout=30)
    loop.close()
    loop.queue.put_async = mock.Mock()
    may_return.set()
    thread.join(30)
    assert not thread.is_alive() and not loop.queue.put_async.called
