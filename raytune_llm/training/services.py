"""What a run calls beside the model that it trains: sampler, rewards, reference, teacher.

A loader builds one in this process. Ray Serve's replicas call the same loaders.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.config.sampling import SleepLevel
from raytune_llm.data.groups import Group
from raytune_llm.errors import UserError
from raytune_llm.external_server import ExternalServer
from raytune_llm.generation.completions_client import CompletionsClient
from raytune_llm.generation.protocol import Request, Sample, Sampler
from raytune_llm.generation.sampler import LocalSampler, batching_engine, load_sampler
from raytune_llm.generation.server_sampler import ServerSampler
from raytune_llm.models.budgets import LOCAL_GPU_SHARE
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.head import OutputHead
from raytune_llm.models.inference import CompletionOutputs, LocalReference, Reference
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.lora import only_adds
from raytune_llm.models.offload import Offloader, release_cached_memory
from raytune_llm.models.source import ModelSource
from raytune_llm.rewards.manager import LocalRewardModels, RewardModels
from raytune_llm.rewards.pool import FunctionRunner
from raytune_llm.rewards.scorer import load_scorer
from raytune_llm.training.job import Job
from raytune_llm.training.preflight import load_functions
from raytune_llm.training.run_folder import ROLLOUT_ADAPTERS

log = logging.getLogger(__name__)


class TeacherModel(Reference, Protocol):
    """In gkd, its outputs have the hidden `states`."""

    def head(self, device: torch.device) -> OutputHead:
        """The output head that turns those states into logits."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]: ...


class LocalTeacher(LocalReference):
    def __init__(
        self, source: ModelSource, config: OnlineConfig, hardware: Hardware, longest: int
    ) -> None:
        network, is_gkd = load_frozen(source, hardware), isinstance(config, GkdConfig)
        super().__init__(network, hardware, config.rollout.temperature, states=is_gkd)
        self._network, self._offloader = network, Offloader()
        has_whole_gpus = hardware.is_gpu and hardware.gpus >= 1
        self._is_offloaded = config.offloading.teacher and not has_whole_gpus
        if "teacher" in config.samplers:
            # Its weights also score, so only `_in_use` moves them. Graphs hold their addresses.
            sleeps = config.sleep_level(hardware.is_gpu, hardware.gpus).frees_cache
            level = SleepLevel.CACHE if sleeps or self._is_offloaded else SleepLevel.AWAKE
            engine = batching_engine(
                network, source, config.sampler, hardware, longest, level, also_scores=True
            )
            self._sampler = LocalSampler(engine, source.tokenizer.load().backend_tokenizer, level)
            self._sampler.sleep()
        self._offload()

    def head(self, device: torch.device) -> OutputHead:
        head = self._model.head
        if head.weight.device == device and not self._is_offloaded:
            return head
        with self._in_use():
            return copy.deepcopy(head).to(device)

    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        with self._in_use():
            return super().read(groups)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        with self._in_use():
            try:
                return self._sampler.sample(requests)
            finally:
                self._sampler.sleep()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._offloader.restore()
        try:
            yield
        finally:
            self._offload()

    def _offload(self) -> None:
        if self._is_offloaded:
            self._offloader.offload_frozen(self._network)
            release_cached_memory()


@dataclass(frozen=True)
class Services:
    """A run has those that its config's `roles` name."""

    cleanup: ExitStack = field(default_factory=ExitStack)  # of what uses the others, so it is first
    policy: Sampler | None = None
    reward: RewardModels | None = None
    reference: Reference | None = None
    teacher: TeacherModel | None = None
    functions: FunctionRunner | None = None
    share_cores: bool = False  # the reward and the reference each use all of the same CPUs

    def close(self) -> None:
        for service in vars(self).values():
            if hasattr(service, "close"):
                service.close()


def load_policy(job: Job, hardware: Hardware) -> LocalSampler:
    config = job.config
    assert isinstance(config, OnlineConfig)
    torch.manual_seed(config.run.seed)  # some adapters have random parts that are not trained
    level = config.sleep_level(hardware.is_gpu, hardware.gpus)
    sampler = load_sampler(
        job.model, config.sampler, hardware, config.tuning, job.max_length, level
    )
    if sampler.limit < job.max_length:
        raise UserError(
            f"The sampler holds {sampler.limit} tokens, and a prompt with its completion "
            f"may have {job.max_length}. Raise `kv_cache_tokens`."
        )
    return sampler


def load_reward(job: Job, hardware: Hardware) -> RewardModels:
    return LocalRewardModels([load_scorer(model, hardware) for model in job.reward_models])


def load_reference(job: Job, hardware: Hardware) -> Reference:
    config = job.config
    if job.reference_model:
        network = load_frozen(job.reference_model, hardware)
    else:  # an adapter stays unmerged where the trainer's does, so that both round alike
        keeps_adapter = job.model.continues_adapter(config.tuning) or only_adds(config.tuning)
        network = load_frozen(job.model, hardware, merge=not keeps_adapter)
    temperature = config.rollout.temperature if isinstance(config, OnlineConfig) else 1.0
    return LocalReference(network, hardware, temperature)


def load_teacher(job: Job, hardware: Hardware) -> TeacherModel:
    assert job.teacher_model and isinstance(job.config, OnlineConfig)
    return LocalTeacher(job.teacher_model, job.config, hardware, job.max_length)


LOADERS: dict[str, Callable[[Job, Hardware], Any]] = {
    "policy": load_policy,
    "reward": load_reward,
    "reference": load_reference,
    "teacher": load_teacher,
    "functions": load_functions,
}


def with_local_services(
    given: Services, job: Job, hardware: Hardware, shares: Mapping[str, float]
) -> Services:
    """The roles that no one else provides are loaded here, with those `shares` of the GPU."""
    config = job.config
    if isinstance(config, OnlineConfig) and config.samples and config.servers.rollout_url:
        given = replace(given, policy=given.policy or _connect_policy(job, config))
    loaded = {
        role: LOADERS[role](job, replace(hardware, gpus=shares.get(role, LOCAL_GPU_SHARE)))
        for role in config.roles
        if getattr(given, role) is None
    }
    return replace(given, **loaded)


def _connect_policy(job: Job, config: OnlineConfig) -> Sampler:
    servers = config.servers
    assert servers.rollout_url
    server = ExternalServer(
        "rollout", servers.rollout_url, servers.vllm_server_timeout, servers.server_api_key
    )
    client = CompletionsClient(server, job.template)
    _check_log_probs(client, server, config)
    return ServerSampler(client, job.model, config.tuning, Path(job.folder.name, ROLLOUT_ADAPTERS))


def _check_log_probs(
    client: CompletionsClient, server: ExternalServer, config: OnlineConfig
) -> None:
    """A server's come before the temperature or after top-k and top-p. The trainer's do neither."""
    rollout = config.rollout
    is_tempered, is_truncated = rollout.temperature != 1, rollout.top_p < 1 or rollout.top_k > 0
    if not (is_tempered or is_truncated):
        return
    is_processed = client.tempers_log_probs()
    if is_processed and is_truncated:
        cause = f"{server} renormalises its log-probs after `top_p` and `top_k`"
        fix = "Leave those out, or set `temperature: 1` and start vLLM without --logprobs-mode"
    elif is_tempered and not is_processed:
        cause = f"{server} gives its log-probs at temperature 1"
        fix = "Set `temperature: 1`, or start vLLM with --logprobs-mode processed_logprobs"
    else:
        return
    if config.trains_on_sampler_log_probs:
        raise UserError(f"{cause}, and this run corrects or masks by them. {fix}.")
    log.warning("%s, so `sampler_gap` will not be near 0.", cause)
