"""How much of a worker's GPU the samplers inside it get."""

import logging

import torch

from raytune_llm.errors import first_line
from raytune_llm.memory.estimate import Device
from raytune_llm.memory.sizes import RunSizes, local_samplers, local_shares
from raytune_llm.memory.worker import WorkerEstimate
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import tuned_meta_model
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

log = logging.getLogger(__name__)


def find_local_shares(
    job: Job, plan: Plan, hardware: Hardware, workers: int, gpu_share: float
) -> dict[str, float]:
    """By role. The job's config must have its checkpointing settled."""
    if not (hardware.is_gpu and local_samplers(job.config)):
        return {}
    total = torch.cuda.get_device_properties(hardware.device).total_memory
    device = Device(True, str(hardware.dtype).removeprefix("torch."), workers, total, gpu_share)
    try:
        network = tuned_meta_model(job.model, job.config.tuning, job.labels)
        worker = WorkerEstimate.of(job.config, job.models, network, device, plan.longest_group)
        return local_shares(RunSizes(worker).on(workers))
    except Exception as error:  # the model may load all the same; if not, loading says why
        log.warning("The sampler's memory cannot be estimated (%s).", first_line(error))
        return {}
