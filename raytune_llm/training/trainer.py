"""A run's place in its data."""

from collections.abc import Iterator

from raytune_llm.data.groups import Example
from raytune_llm.data.stream import ExampleStream, StepRows
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.plan import Plan


class StepLoader:
    """The loop takes a batch for each step, and a feed may take more. All workers do alike."""

    def __init__(self, rows: ExampleStream, plan: Plan, comm: Communicator) -> None:
        self.plan, self._rows, self._comm = plan, rows, comm
        self.taken = 0  # set it before the first is drawn, to resume
        self.current = StepRows([], 0.0, False)  # all that this step has taken
        self._stream: Iterator[StepRows] | None = None
        self._next: StepRows | None = None

    def start_step(self) -> list[Example]:
        self.current = StepRows([], 0.0, False)
        return self.more()

    def more(self) -> list[Example]:
        rows, earlier, self._next = self.peek(), self.current, None
        self.taken += 1
        ends_epoch = earlier.ends_epoch or rows.ends_epoch
        self.current = StepRows(earlier.examples + rows.examples, rows.epoch, ends_epoch)
        return rows.examples

    def peek(self) -> StepRows:
        self._stream = self._stream or self._comm.broadcast_stream(
            self._rows.steps(skip=self.taken)
        )
        self._next = self._next or next(self._stream)
        return self._next
