"""Recording a function's work on a GPU as a CUDA graph, and seeing beforehand whether it can be."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Compute = Callable[[], Tensor]

aten = torch.ops.aten

# torch allows a process one capture, and it may have two samplers.
_ONE_AT_A_TIME = threading.Lock()
_FROM_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# No tag says so, but these read their inputs on the host, at least on some GPUs or in some dtypes.
_READ_INSIDE = ("grouped_mm", "bitsandbytes::int8")


class Capturer:
    """Its graphs share their memory, so a replay's result lasts only until the next of any."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, compute: Compute) -> Compute:
        graph, side = torch.cuda.CUDAGraph(), self._stream
        usual = torch.cuda.current_stream(side.device)
        side.wait_stream(usual)
        # `torch.cuda.graph` would leave this thread on the side stream if the capture failed.
        with _ONE_AT_A_TIME, torch.cuda.stream(side):
            try:
                compute()  # libraries set themselves up for a stream when they first meet it
                with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                    result = compute()
            finally:
                usual.wait_stream(side)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def host_operation(compute: Compute) -> str | None:
    """Runs it, and names its first operation that moves a value to or from the host.

    Unlike `torch.cuda.set_sync_debug_mode`, this leaves other threads alone.
    """
    with _Watch() as watch:
        compute()
    return watch.found


class _Watch(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, an operation that is made of others arrives whole
            result = op.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            result = op(*args, **(kwargs or {}))
            if not self.found and _needs_host(op, args, result):
                self.found = op.name()
        return result


def _needs_host(op: Any, args: Any, result: Any) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = (index for index in args[1] if index is not None)
        return any(each.dtype == torch.bool or each.device != result.device for each in indices)
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        return any(each.device != result.device for each in args if isinstance(each, Tensor))
    if op is aten.lift_fresh.default:  # `torch.tensor`
        return not result.is_cpu
    return bool(_FROM_VALUES & set(op.tags)) or any(name in op.name() for name in _READ_INSIDE)
