"""A run's teacher, wherever it is: a model, servers that are chosen by tag, or the student."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Example, Group
from raytune_llm.errors import UserError
from raytune_llm.external_server import ExternalServer
from raytune_llm.generation.completions_client import CompletionsClient
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.models.offload import release_cached_memory
from raytune_llm.training.learner import Learner
from raytune_llm.training.preflight import teacher_servers_of
from raytune_llm.training.reference import Forward, ReferencePolicy
from raytune_llm.training.services import TeacherModel

T = TypeVar("T")


class Teacher:
    """It sees a row's `teacher_prompt`, if the row has one, in place of the student's prompt."""

    def __init__(
        self,
        config: OnlineConfig,
        template: ChatTemplate,
        model: TeacherModel | None,
        learner: Learner,
    ) -> None:
        self._settings, self._model, self._learner = config.teacher, model, learner
        self._is_offloaded = config.offloading.teacher
        self._top_k = (config.gkd.gkd_logits_topk or 0) if isinstance(config, GkdConfig) else 0
        timeout, key = config.servers.server_timeout, config.servers.server_api_key
        self._clients = [
            CompletionsClient(ExternalServer("teacher", route.url, timeout, key), template)
            for route in config.teacher.routes
        ]
        self._student: Forward = learner.forward  # the teacher in self-distillation
        if config.teacher_is_base_model:
            self._student = ReferencePolicy(learner, None).forward

    def forward(
        self, examples: list[Example], groups: list[Group]
    ) -> dict[int, list[CompletionOutputs]]:
        """By index, for the groups that this worker will train on. Every worker calls it."""
        indices = self._learner.local_indices(groups)
        groups = [
            replace(g, prompt=_prompt(row, g.prompt))
            for row, g in zip(examples, groups, strict=True)
        ]
        local = [groups[index] for index in indices]
        if self._model:
            with self._taking_turn():
                outputs = self._model.read(local)
        elif self._clients:
            rows = [examples[index] for index in indices]
            outputs = self._route(rows, local, lambda client, some: client.read(some, self._top_k))
        else:
            of_all = self._student(groups)
            outputs = [of_all[index] for index in indices]
        return dict(zip(indices, outputs, strict=True))

    def sample(self, examples: list[Example], requests: Sequence[Request]) -> list[Sample]:
        pairs = zip(examples, requests, strict=True)
        own = [replace(request, prompt=_prompt(row, request.prompt)) for row, request in pairs]
        if self._model:
            with self._taking_turn():
                return self._model.sample(own)
        return self._route(examples, own, CompletionsClient.sample)

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """An offloaded teacher takes the memory of the activations, on any worker's GPU."""
        if self._is_offloaded:
            release_cached_memory()
            self._learner.comm.barrier()
        yield
        if self._is_offloaded:
            self._learner.comm.barrier()

    def _route(
        self,
        examples: list[Example],
        items: list[Any],
        call: Callable[[CompletionsClient, Any], list[T]],
    ) -> list[T]:
        """Sends each item to its row's server, all servers at once. Results keep the order."""
        servers = teacher_servers_of(examples, self._settings)
        shares: list[list[Any]] = [[] for _ in self._clients]
        for server, item in zip(servers, items, strict=True):
            shares[server].append(item)
        with ThreadPoolExecutor(len(shares)) as threads:
            results = list(map(iter, threads.map(call, self._clients, shares)))
        return [next(results[server]) for server in servers]


def _prompt(example: Example, students: list[int]) -> list[int]:
    (group,) = example.groups
    if "teacher_prompt" in group.columns and students != group.prompt:
        raise UserError(
            f"The `teacher_prompt` of {example.place} stands for the row's prompt, but an agent or "
            "an environment has given the model another. Remove that column."
        )
    return group.columns.get("teacher_prompt", students)
