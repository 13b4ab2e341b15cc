"""One of the two processes of test_learner.py: a user's own loop on the learner, under ZeRO."""

import json
import os
import sys
from itertools import permutations
from pathlib import Path

import torch
import torch.distributed as dist

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.engines.zero import DeepSpeed
from raytune_llm.errors import UserError
from raytune_llm.losses.terms import Sum, Terms, sft_loss
from raytune_llm.models import tensor_files
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import LanguageModel
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.learner import Learner
from tests.support import tiny


def per_group_loss(outputs, batch):
    return Terms(Sum(sft_loss(outputs, batch).loss.value, "groups"), {})


def train(folder, zero_stage, comm):
    """Two steps of two calls each. Only one worker has a group in the first call."""
    settings = OptimizerSettings(adam_epsilon=1.0, weight_decay=0.0, max_grad_norm=1.0)
    learner = Learner(
        LanguageModel(tiny.make_model()),
        OptimizerFactory(settings),
        hardware=Hardware.detect("float32", gpu=False),
        backend=DeepSpeed({"zero_optimization": {"stage": zero_stage}}),
        comm=comm,
        micro_batch_tokens=30,
    )
    groups, refusals = tiny.random_groups(0), 0
    for _ in range(2):
        learner.forward_backward(groups[:1], sft_loss)
        try:
            learner.forward_backward(groups[:1], per_group_loss)
        except UserError:
            refusals += 1
        learner.forward(groups)
        learner.forward_backward(groups[1:], sft_loss)
        metrics = learner.optim_step(0.5)
        learner.save(folder)
        learner.load(folder)
    (folder / f"rank-{comm.rank}.json").write_text(json.dumps(metrics | {"refusals": refusals}))
    return learner


if __name__ == "__main__":
    root, comm = Path(sys.argv[1]), Communicator(int(os.environ["RANK"]), 2)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/meeting", rank=comm.rank, world_size=comm.size)
    tensor_files.FILE_BYTES = 9000  # less than a worker's part of the embedding
    learners = {stage: train(root / f"zero{stage}", int(stage), comm) for stage in sys.argv[2:]}
    for (written, _), (stage, learner) in permutations(learners.items(), 2):
        learner.forward_backward(tiny.random_groups(1), sft_loss)  # so that no slot is as it was
        learner.optim_step(0.5)
        learner.load(root / f"zero{written}")
        learner.save(root / f"zero{written}-through-{stage}")
    for stage, learner in learners.items():
        learner.load(root / f"zero{stage}", weights_only=True)
        for slot in (engine := learner.engine).slots():
            held = [name for name, part in engine.parts(slot).items() if part.elements]
            assert held and not any(engine.read_part(name, slot).any() for name in held)
    dist.destroy_process_group()
