"""Retrying a call whose replica is lost, with a fake deployment handle."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from raytune_llm.openai_api.errors import ApiError
from raytune_llm.serving import clients
from raytune_llm.serving.clients import RETRIES, RemoteBackend, RemoteRewardModels, RemoteSampler

LOST = object()


class Call:
    """Gives its items, and loses its replica at `LOST`."""

    def __init__(self, items):
        self.items, self.is_cancelled = list(items), False

    def result(self):
        if (item := self.items.pop(0)) is LOST:
            raise RayActorError
        return item

    def cancel(self):
        self.is_cancelled = True

    def __await__(self):
        return self.__anext__().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.items:
            raise StopAsyncIteration
        return self.result()


class Handle:
    def __init__(self, *scripts):
        self.scripts, self.calls = list(scripts), []
        self.score = SimpleNamespace(remote=self.remote)

    def options(self, **_):
        return self

    def remote(self, *_):
        self.calls.append(Call(self.scripts.pop(0)))
        return self.calls[-1]


def from_worker(handle, monkeypatch):
    monkeypatch.setattr(clients.serve, "get_app_handle", lambda _: handle)
    return RemoteRewardModels("reward", parts=1).score(["text"])


def from_route(handle, _):
    return asyncio.run(RemoteBackend("reward", handle).score(["text"], None))


def from_stream(handle, _):
    async def collect():
        return [
            item async for items in RemoteBackend("policy", handle).stream([]) for item in items
        ]

    return asyncio.run(collect())


@pytest.mark.parametrize(
    ("call", "error"),
    [(from_worker, RayActorError), (from_route, ApiError), (from_stream, ApiError)],
)
def test_a_call_is_retried_a_few_times_and_then_fails(call, error, monkeypatch):
    assert call(Handle(*[[LOST]] * RETRIES, [[7]]), monkeypatch) == [7]
    handle = Handle(*[[LOST]] * (RETRIES + 1), [[7]])
    with pytest.raises(error) as caught:
        call(handle, monkeypatch)
    assert len(handle.calls) == RETRIES + 1
    assert error is RayActorError or caught.value.status_code == 503


def test_a_stream_that_has_begun_is_not_retried():
    handle = Handle([[1], LOST], [[1], [2]])
    with pytest.raises(ApiError, match="was lost"):
        from_stream(handle, None)
    assert [call.is_cancelled for call in handle.calls] == [True]


@pytest.mark.parametrize(
    ("replies", "sleeps"),
    [([False, False], False), ([False, ActorDiedError()], True), (None, True)],
    ids=["awake", "one lost", "all lost"],
)
def test_a_lost_replica_does_not_fail_the_call_to_sleep(monkeypatch, replies, sleeps):
    def results(return_exceptions):
        if replies is None:
            raise DeploymentUnavailableError("policy")
        return replies

    handle = SimpleNamespace(broadcast=lambda _: SimpleNamespace(results=results))
    monkeypatch.setattr("ray.serve.get_app_handle", lambda _: handle)
    assert RemoteSampler("policy", 1, None).sleep() is sleeps
