"""A `TrainingClient` whose one worker is in the test's own process, and loops to run on one."""

import pickle
from contextlib import ExitStack

from raytune_llm.client.session import open_session
from raytune_llm.errors import WorkersLost
from raytune_llm.models.hardware import Hardware
from raytune_llm.training_client import TrainingClient
from raytune_llm.worker import WorkerContext


class LocalWorkers:
    def __init__(self, job, plan):
        self._job, self._plan, self._stack = job, plan, ExitStack()
        self.session, self.is_doomed = None, False

    def call(self, name, *arguments):
        if self.is_doomed:
            self.session, self.is_doomed = None, False
            raise WorkersLost("Worker 0 was lost.")
        if not self.session:
            hardware = Hardware.detect(self._job.config.model.torch_dtype, gpu=False)
            context = WorkerContext(tables={}, hardware=hardware)
            self.session = self._stack.enter_context(open_session(self._job, self._plan, context))
        return getattr(self.session, name)(*pickle.loads(pickle.dumps(arguments)))

    def shut_down(self):
        self._stack.close()


class LocalClient(TrainingClient):
    def _connect(self, job, plan):
        self.workers = LocalWorkers(job, plan)
        return self.workers


def run_steps(client, rows, steps, loss="cross_entropy", calls=(5,), **settings):
    """Steps of five rows in file order, each in calls of these sizes. Returns their metrics."""
    found = []
    for step in steps:
        left = iter(rows[5 * step : 5 * step + 5])
        for size in calls:
            groups = [group for _ in range(size) for group in client.encode(next(left))]
            client.forward_backward(groups, loss, **settings)
        found.append(client.optim_step())
    return found


def assert_same_steps(found, expected, atol=1e-5):
    for own, other in zip(found, expected, strict=True):
        for key, value in own.items():
            assert abs(value - other[key]) <= atol * max(1, abs(value)), (key, own, other)
