import pytest
from ray.exceptions import ActorDiedError, RayTaskError
from ray.train import WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from raytune_llm import UserError
from raytune_llm.cluster.events import Heartbeat
from raytune_llm.cluster.failures import describe_fault
from raytune_llm.cluster.monitor import StallDetector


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


LOST = WorkerHealthCheckFailedError("lost", ActorDiedError())
PEER = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")


@pytest.mark.parametrize(
    ("failures", "fault"),
    [
        ([PEER, LOST], "Worker 1 was lost."),
        ([PEER], "A worker was lost; the others cannot reach it."),
        ([RayTaskError("f", "", ConnectionError("gone"))], "The workers failed: gone"),
        ([UserError("mine"), PEER], None),
        ([KeyError("a bug")], None),
        ([RayTaskError("f", "", ValueError("a bug in a replica"))], None),
    ],
)
def test_only_what_another_try_could_mend_is_a_fault(failures, fault):
    assert describe_fault(WorkerGroupError("", dict(enumerate(failures)))) == fault
