"""Steps whose loss or gradient was not finite. The engine has left the weights as they were."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytune_llm.errors import UserError, some_of
from raytune_llm.training.learner import Metrics

log = logging.getLogger(__name__)

ADVICE = (
    "Its checkpoints are intact, though the last may have diverged already. Start from an earlier "
    "one in a new `output_dir`, with a lower `learning_rate` or a wider `torch_dtype`."
)

_MOST_IN_A_ROW = 3
_MOST_WHILE_SCALING = 20  # float16 starts at a loss scale that overflows, and halves it each time


@dataclass
class Skips:
    scales_loss: bool
    total_steps: int
    in_a_row: int = 0

    def was_skipped(self, step: int, updates: Sequence[Metrics], rows: Sequence[str]) -> bool:
        """Raises once there have been too many."""
        failed = next((u for u in updates if not math.isfinite(u["grad_norm"])), None)
        self.in_a_row = self.in_a_row + 1 if failed else 0
        if not failed:
            return False
        is_loss = not math.isfinite(failed["loss"])
        cause = f"The loss is {failed['loss']}" if is_loss else "The gradient is not finite"
        log.warning(
            "%s at step %d, so it is skipped. Its rows: %s.", cause, step, some_of(rows, "; ", 8)
        )
        most = _MOST_WHILE_SCALING if self.scales_loss and not is_loss else _MOST_IN_A_ROW
        if self.in_a_row >= min(most, self.total_steps):
            raise UserError(
                f"{cause} at step {step}, and {self.in_a_row} steps in a row were skipped, so the "
                f"run stops. {ADVICE}"
            )
        return True
