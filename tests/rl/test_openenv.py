"""A real OpenEnv server on 127.0.0.1 as the environment."""

import socket
import threading
import time
from contextlib import ExitStack, closing

import pytest
import uvicorn

pytest.importorskip("openenv")

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

from raytune_llm.environments.openenv_client import connect
from raytune_llm.errors import UserError
from tests.rl.test_tools import agent, call

__all__ = ["agent"]


class Add(Action):
    """Adds to the total."""

    n: int


class Total(Observation):
    text: str


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, goal=9):
        self.goal, self.total = goal, 0
        return Total(text=f"Reach {goal}.", metadata={"hidden": 1})

    def step(self, action):
        self.total += action.n
        return Total(text=f"At {self.total}.", reward=self.total, done=self.total == self.goal)


class Shouter(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("shouter")

        @server.tool
        def shout(text: str) -> str:
            """Shouts."""
            return text.upper()

        super().__init__(server)

    def reset(self):
        return Observation()

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


@pytest.fixture
def serve():
    def start(kinds=(Counter, Add, Total), sessions=2, port=0):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = create_fastapi_app(*kinds, max_concurrent_envs=sessions)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        stack.callback(stop)
        return url, stop

    with ExitStack() as stack:
        yield start


def test_each_episode_has_a_session_though_the_server_has_fewer(agent, serve):
    turns = [call("step", n=1), call("step", n="x"), call("step", n=2), call("step", n=5)]
    (logged,) = agent.run(
        [{"prompt": [{"role": "user", "content": "Play."}], "goal": 3}],
        [*turns, "ok<|end|>"],
        environment_factory=serve()[0],
        num_generations=4,
        global_batch_size=4,
    )
    assert (logged["rewards/OpenEnv/mean"], logged["rewards/OpenEnv/std"]) == (1 + 3, 0)
    assert (logged["reward_failures"], logged["tools/failure_frequency"]) == (0, 0.5)
    group = agent.trained[0]
    prompt, played = map(agent.tokenizer.decode, (group.prompt, group.completions[0].ids))
    assert "Play.\n\nReach 3.<|end|>" in prompt
    assert "Adds to the total." in prompt
    assert "At 1.<|end|>" in played
    assert "At 3.\nThe episode is over.<|end|>" in played


def test_an_mcp_environment_has_its_own_tools(serve):
    url, _ = serve((Shouter, CallToolAction, CallToolObservation))
    with closing(connect(url, 10)) as environment:
        assert environment.reset() is None
        assert environment.shout(text="hi") == "HI"
        schema = environment.shout.json_schema["function"]
        assert (schema["description"], schema["parameters"]["required"]) == ("Shouts.", ["text"])
        with pytest.raises(ValueError, match="text"):
            environment.shout()
        assert environment.get_reward() == 0


def test_a_lost_session_fails_its_episode_even_if_the_server_is_back(serve):
    url, stop = serve()
    with closing(connect(url, 10)) as environment:
        environment.reset()
        environment.step(n=1)
        stop()
        serve(port=int(url.rpartition(":")[2]))
        time.sleep(0.1)
        with pytest.raises(ValueError, match="over"):
            environment.step(n=1)
        with pytest.raises(ConnectionError, match=r"OpenEnv server .* failed"):
            environment.get_reward()


def test_a_full_or_absent_server_is_named(serve):
    url, stop = serve(sessions=1)
    with closing(connect(url, 10)) as first, closing(connect(url, 0.5)) as second:
        first.reset()
        with pytest.raises(ConnectionError, match="max_concurrent_envs"):
            second.reset()
    stop()
    with pytest.raises(UserError, match="No OpenEnv server answers") as error:
        connect(url.replace("//", "//me:secret@"), 1)
    assert "secret" not in str(error.value)
