"""The settings of the online stages: rollouts, turns, external servers and PPO."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import Unused, changed, option, require_package
from raytune_llm.config.paths import is_url
from raytune_llm.errors import UserError

OPENENV = "raytune_llm.environments.openenv_client:connect"


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    max_completion_length: int = option(512, help="The most tokens in a sampled completion.", ge=1)
    temperature: float = option(
        0.9, help="Temperature of the policy, in sampling and in the loss.", gt=0
    )
    top_p: float = option(
        1.0, help="Sample only from the likeliest tokens that sum to this probability.", gt=0, le=1
    )
    top_k: int = option(
        0, help="Sample only from this many of the likeliest tokens; 0 is all.", ge=0
    )
    async_generate: bool = option(
        False, help="Sample the next step's rollouts while this step trains."
    )
    max_staleness: int = option(
        1,
        help="The most steps by which the sampler's weights may lag, under `async_generate`.",
        ge=1,
    )
    staleness_weight_cap: float = option(
        2.0, help="Cap on the importance weight that corrects a token for stale weights.", ge=1
    )
    log_completions: bool = option(
        False, help="Write completions.jsonl, and print a few completions with their rewards."
    )
    num_sample_generations: int = option(
        10, help="How many times in a run `log_completions` prints completions.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class TurnSettings:
    tools: tuple[str, ...] = option(
        (), help="Functions that the model may call, each as file.py:function.", code=True
    )
    environment_factory: str | dict[str, str] | None = option(
        None,
        help="A class, as file.py:Class, whose instance lives for an episode and whose methods are "
        "tools, or the URL of an OpenEnv server. Or several by name, "
        "for each row's `environment` to choose from.",
        code=True,
    )
    max_tool_calling_iterations: int | None = option(
        None, help="The most turns in an episode whose tool calls are run.", ge=0
    )
    multi_turn_scheduler: str | None = option(
        None,
        help="A function that replies to the model between its turns, as file.py:function.",
        min_length=1,
        code=True,
    )
    agent: str | None = option(
        None,
        help="A function that plays an episode against an OpenAI-compatible endpoint and returns "
        "its reward, as file.py:function.",
        min_length=1,
        code=True,
    )
    max_turns: int | None = option(
        None, help="The most turns that the model takes in an episode.", ge=1
    )
    completion_length_limit_scope: Literal["per_round", "total"] = option(
        "per_round",
        help="Whether `max_completion_length` is for each of `max_turns` turns, or for all.",
    )
    episode_timeout: float = option(
        3600.0, help="Seconds that an episode may take, sampling included.", gt=0
    )
    tool_timeout: float = option(
        120.0, help="Seconds for a turn's tool calls, or an environment's `reset` or `close`.", gt=0
    )
    max_concurrent_episodes: int | None = option(
        None,
        help="Episodes that a worker plays at once, each in a process of its own (default: as many "
        "as half of the free memory holds, up to 256).",
        ge=1,
    )

    @property
    def code(self) -> list[str]:
        """The references to the user's code that episodes run."""
        given = self.environment_factory
        factories = list(given.values()) if isinstance(given, dict) else [given]
        # For a server that is its client, so that no episode's process waits to import it.
        factories = [OPENENV if each and is_url(each) else each for each in factories]
        return list(filter(None, [*self.tools, *factories, self.multi_turn_scheduler, self.agent]))

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @property
    def has_episodes(self) -> bool:
        """If not, a completion is one turn."""
        return bool(self.code)

    @property
    def turn_limit(self) -> int | None:
        rounds = self.max_tool_calling_iterations
        limits = [self.max_turns, rounds + 1 if self.has_tools and rounds is not None else None]
        return min(filter(None, limits), default=None)

    @property
    def limits_each_turn(self) -> bool:
        """Whether `max_completion_length` is for each turn. As in TRL, not without `max_turns`."""
        is_each = self.completion_length_limit_scope == "per_round"
        return is_each and self.has_episodes and bool(self.max_turns)


@dataclass(frozen=True, kw_only=True)
class ExternalServerSettings:
    server_timeout: float = option(
        60.0, help="Seconds to wait while a reward or teacher server is down.", gt=0
    )
    server_api_key: str | None = option(
        None, help="The bearer token that reward, teacher and vLLM servers are sent.", secret=True
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ExternalServerSettings):
    use_vllm: bool = option(
        False, help="Sample with vLLM as `vllm_mode` says, in place of a Ray Serve deployment."
    )
    vllm_mode: Literal["server", "colocate"] | None = option(
        None, help="Where vLLM samples: on a running server, or inside the training workers."
    )
    vllm_server_base_url: str | None = option(None, help="URL of the vLLM server.")
    vllm_server_host: str | None = option(
        None, help="Host of the vLLM server, in place of `vllm_server_base_url`.", min_length=1
    )
    vllm_server_port: int = option(
        8000, help="Port of the vLLM server at `vllm_server_host`.", ge=1, le=65535
    )
    vllm_server_timeout: float = option(
        240.0, help="Seconds to wait while the vLLM server is down.", gt=0
    )

    @property
    def rollout_url(self) -> str | None:
        if self.vllm_mode != "server":
            return None
        by_host = (
            self.vllm_server_host and f"http://{self.vllm_server_host}:{self.vllm_server_port}"
        )
        return self.vllm_server_base_url or by_host


@dataclass(frozen=True, kw_only=True)
class PpoSettings:
    ppo_epochs: int = option(4, help="How often each step's rollouts are trained on (PPO).", ge=1)
    ppo_buffer_size: int = option(
        1, help="Global batches that a step samples, and so updates in each PPO epoch.", ge=1
    )
    kl_coef: float = option(0.05, help="Weight of the KL penalty in the reward (PPO).", ge=0)
    ppo_target: float | None = option(
        None,
        help="Target KL of a completion, which `kl_coef` adapts to (default: it is fixed).",
        gt=0,
    )
    ppo_score_norm: bool = option(
        False, help="Standardise scores by their running mean and deviation (PPO)."
    )
    ppo_whiten_rewards: bool = option(
        False, help="Scale each step's token rewards to variance 1 (PPO)."
    )
    critic: Literal["head", "reward_model"] = option(
        "head", help="The value model: a head on the policy, or a trained copy of the reward model."
    )
    cliprange: float = option(0.2, help="Clip range of the policy loss (PPO).", gt=0)
    cliprange_value: float = option(0.2, help="Clip range of the value loss (PPO).", gt=0)
    vf_coef: float = option(0.1, help="Weight of the value loss (PPO).", ge=0)
    gamma: float = option(1.0, help="Discount factor (PPO).", ge=0, le=1)
    lam: float = option(0.95, help="Lambda of generalised advantage estimation (PPO).", ge=0, le=1)
    missing_eos_penalty: float = option(
        0.0, help="Subtracted from the score of a truncated completion (PPO).", ge=0
    )


def check_turns(turns: TurnSettings) -> Unused:
    if not turns.has_episodes:
        reason = "there is no `tools`, `environment_factory`, `multi_turn_scheduler` or `agent`"
        return dict.fromkeys(changed(turns), reason)
    for reference in turns.code:
        if ":" not in reference:
            key = "tools" if reference in turns.tools else "environment_factory"
            key = "multi_turn_scheduler" if reference == turns.multi_turn_scheduler else key
            key = "agent" if reference == turns.agent else key
            raise UserError(f"Give `{key}` as file.py:function, or module:function.")
    if turns.agent:
        if len(turns.code) > 1:
            raise UserError(
                "`agent` plays the whole episode, so it takes no `tools`, `environment_factory` or "
                "`multi_turn_scheduler`. Call those from the agent."
            )
        return dict.fromkeys(changed(turns, "max_tool_", "tool_"), "the agent runs its own tools")
    if OPENENV in turns.code:
        require_package("openenv", "A URL as `environment_factory`", "openenv")
    if not turns.multi_turn_scheduler:
        return {}
    if turns.has_tools:
        raise UserError(
            "`multi_turn_scheduler` replies to the model in place of `tools` and "
            "`environment_factory`. Keep one of the two ways."
        )
    if not turns.max_turns:
        raise UserError("`multi_turn_scheduler` needs `max_turns`.")
    return dict.fromkeys(changed(turns, "max_tool_", "tool_"), "the scheduler runs its own tools")
