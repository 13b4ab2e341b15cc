"""A run's teacher, wherever it is: a model, servers that are chosen by tag, or the student."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Example, Group
from raytune_llm.external_server import ExternalServer
from raytune_llm.generation.completions_client import CompletionsClient
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.generation.teacher import Teacher
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.training.learner import Learner
from raytune_llm.training.preflight import teachers_of
from raytune_llm.training.reference import reference_reader

T = TypeVar("T")


class Teachers:
    def __init__(
        self, config: OnlineConfig, template: ChatTemplate, model: Teacher | None, learner: Learner
    ) -> None:
        self._settings, self._model, self._learner = config.teacher, model, learner
        self._rivals = config.gkd.gkd_logits_topk if isinstance(config, GkdConfig) else None
        patience, key = config.servers.server_timeout, config.servers.server_api_key
        servers = [
            ExternalServer("teacher", route.url, patience, key) for route in config.teacher.routes
        ]
        self._clients = [CompletionsClient(server, template) for server in servers]
        self._as_student = (
            reference_reader(learner, None) if config.teacher_is_start else learner.forward
        )

    def read(self, rows: list[Example], groups: list[Group]) -> dict[int, list[CompletionOutputs]]:
        """By index, of those groups that this worker would train on. Every worker calls it."""
        mine = self._learner.local_indices(groups)
        groups = [replace(g, prompt=_prompt(row)) for row, g in zip(rows, groups, strict=True)]
        own_rows, own = [rows[index] for index in mine], [groups[index] for index in mine]
        if self._model:
            readings = self._model.read(own)
        elif self._clients:
            readings = self._routed(
                own_rows, own, lambda client, some: client.read(some, self._rivals or 0)
            )
        else:
            every = self._as_student(groups)
            readings = [every[index] for index in mine]
        return dict(zip(mine, readings, strict=True))

    def sample(self, rows: list[Example], requests: Sequence[Request]) -> list[Sample]:
        asked = [
            replace(each, prompt=_prompt(row)) for row, each in zip(rows, requests, strict=True)
        ]
        if self._model:
            return self._model.sample(asked)
        return self._routed(rows, asked, CompletionsClient.sample)

    def _routed(
        self,
        rows: list[Example],
        items: list[Any],
        call: Callable[[CompletionsClient, Any], list[T]],
    ) -> list[T]:
        """All servers at once, and their answers in the order of the items."""
        owners = teachers_of(rows, self._settings)
        shares: list[list[Any]] = [[] for _ in self._clients]
        for owner, item in zip(owners, items, strict=True):
            shares[owner].append(item)
        with ThreadPoolExecutor(len(shares)) as threads:
            answers = list(map(iter, threads.map(call, self._clients, shares)))
        return [next(answers[owner]) for owner in owners]


def _prompt(row: Example) -> list[int]:
    (group,) = row.groups
    return group.columns.get("teacher_prompt", group.prompt)
