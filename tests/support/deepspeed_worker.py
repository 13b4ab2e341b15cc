"""One of the processes of test_deepspeed.py: it takes part in each of a list of runs."""

import gc
import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from raytune_llm.config.load import load_train_config
from raytune_llm.config.train_config import zero_config
from raytune_llm.engines.zero import DeepSpeed
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.learner import Learner
from raytune_llm.worker import train_locally


@dataclass(frozen=True)
class Observed(DeepSpeed):
    """Counts the base's weights that are whole on this worker before it has an engine.

    With a `loss_factor`, the engine gets losses that are too large, and must scale them back.
    """

    loss_factor: float = 1

    def engine(self, model, optimizer, hardware):
        weights = model.network.named_parameters()
        held.append(sum(weight.numel() for name, weight in weights if ".default" not in name))
        engine = super().engine(model, optimizer, hardware)
        if (factor := self.loss_factor) != 1:
            backward, step = engine.backward, engine.step
            engine.backward = lambda loss: backward(loss * factor)
            engine.step = lambda grad_scale=1.0: step(grad_scale / factor)
        return engine


held = []
forward_backward = Learner.forward_backward


def in_two_calls(learner, groups, loss):
    for part in (groups[:2], groups[2:]):
        forward_backward(learner, part, loss)


def main(runs_file):
    comm = Communicator(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    torch.set_num_threads(1)
    meeting = f"file://{runs_file}.meeting"
    dist.init_process_group("gloo", meeting, rank=comm.rank, world_size=comm.size)
    runs = json.loads(Path(runs_file).read_text())
    for run in runs:
        gc.collect()
        gc.freeze()  # or DeepSpeed's many collections would walk all that the earlier runs left
        keys = run["keys"]
        print("running", keys["output_dir"], flush=True)
        config = load_train_config(keys)
        given = zero_config(config)
        if given["zero_optimization"]["stage"] == 3:  # several of them, as a large model has
            given["zero_optimization"]["sub_group_size"] = 2000
        # Without this, ZeRO-3 would keep weights as small as these whole.
        if not run.get("persists"):
            given["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        backend = Observed(given, run.get("loss_factor", 1))

        def adjust(context, backend=backend):
            return replace(context, comm=comm, backend=backend)

        calls = in_two_calls if run.get("in_two_calls") else forward_backward
        with mock.patch.object(Learner, "forward_backward", calls):
            train_locally(config, adjust)
        dist.barrier()
    if comm.is_rank0:
        names = (Path(run["keys"]["output_dir"]).name for run in runs)
        Path(runs_file).with_name("held.json").write_text(
            json.dumps(dict(zip(names, held, strict=True)))
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    with mock.patch("raytune_llm.training.reports._CURVES", ()):
        main(sys.argv[1])
