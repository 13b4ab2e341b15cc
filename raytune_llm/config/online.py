"""The settings of the stages that sample their own answers."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    max_completion_length: int = option(512, help="The most tokens in a sampled answer.", ge=1)
    temperature: float = option(0.9, help="Divides the logits, in sampling and training.", gt=0)
    top_p: float = option(1.0, help="Sample from this much of the probability.", gt=0, le=1)
    top_k: int = option(0, help="Sample from this many tokens; 0 is all.", ge=0)
    async_generate: bool = option(False, help="Sample the next step while this one trains.")
    max_staleness: int = option(
        1, help="The most steps by which the sampler's weights may then lag.", ge=1
    )
    staleness_weight_cap: float = option(
        2.0, help="The most weight that the correction for that gives a token.", ge=1
    )
    log_completions: bool = option(
        False, help="Write completions.jsonl, and print a few answers with their rewards."
    )
    num_sample_generations: int = option(10, help="How often in a run they are printed.", ge=0)


@dataclass(frozen=True, kw_only=True)
class TurnSettings:
    multi_turn_scheduler: str | None = option(
        None, help="What replies to the model between its turns, as file.py:function.", min_length=1
    )
    max_turns: int | None = option(None, help="The most turns that the model takes.", ge=1)
    completion_length_limit_scope: Literal["per_round", "total"] = option(
        "per_round", help="Whether `max_completion_length` is for each turn, or for all together."
    )


@dataclass(frozen=True, kw_only=True)
class SideServerSettings:
    server_timeout: float = option(
        60.0, help="Seconds to wait while a reward or teacher server is down.", gt=0
    )
    server_api_key: str | None = option(
        None, help="The bearer token that reward, teacher and vLLM servers are sent.", secret=True
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(SideServerSettings):
    use_vllm: bool = option(False, help="Sample as `vllm_mode` says, and not on Ray Serve.")
    vllm_mode: Literal["server", "colocate"] | None = option(
        None, help="From a running vLLM server, or inside the workers."
    )
    vllm_server_base_url: str | None = option(None, help="That server's address.")
    vllm_server_host: str | None = option(None, help="Or its host.", min_length=1)
    vllm_server_port: int = option(8000, help="And its port.", ge=1, le=65535)
    vllm_server_timeout: float = option(240.0, help="Seconds to wait while it is down.", gt=0)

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
    ppo_epochs: int = option(4, help="Passes over each step's rollouts.", ge=1)
    ppo_buffer_size: int = option(
        1, help="Updates in each pass. A step samples this many global batches.", ge=1
    )
    kl_coef: float = option(0.05, help="The weight of the KL penalty.", ge=0)
    ppo_target: float | None = option(
        None,
        help="The KL of an answer that `kl_coef` is steered towards (default: it stays).",
        gt=0,
    )
    ppo_score_norm: bool = option(False, help="Standardise scores, over the whole run so far.")
    ppo_whiten_rewards: bool = option(False, help="Scale a step's token rewards to variance 1.")
    critic: Literal["head", "reward_model"] = option(
        "head", help="A head on the policy, or a model of its own that starts as the reward model."
    )
    cliprange: float = option(0.2, help="How far the probability ratio may leave 1.", gt=0)
    cliprange_value: float = option(0.2, help="How far a value may move in a step.", gt=0)
    vf_coef: float = option(0.1, help="The weight of the value loss.", ge=0)
    gamma: float = option(1.0, help="The discount.", ge=0, le=1)
    lam: float = option(0.95, help="GAE's lambda.", ge=0, le=1)
    missing_eos_penalty: float = option(
        0.0, help="Taken from the score of an answer that did not stop.", ge=0
    )
