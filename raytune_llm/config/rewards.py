"""Settings of the reward functions and reward models that score completions."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import Unused, changed, option
from raytune_llm.config.paths import is_url
from raytune_llm.errors import UserError

# Each built-in reward, and the prefix of the options that only it reads.
BUILT_IN_REWARDS = {
    "accuracy": None,
    "format": None,
    "cosine": "cosine_",
    "repetition": "repetition_",
    "soft_overlong": "soft_",
    "environment": None,
}
_BUILT_IN_NAMES = ", ".join(BUILT_IN_REWARDS)
SCHEDULER = "multi_turn_scheduler"
# A reward's name becomes a column of completions.jsonl, which already has these.
_RESERVED_NAMES = (
    SCHEDULER,
    "step",
    "row",
    "prompt",
    "completion",
    "total_reward",
    "advantages",
    "failure",
)


@dataclass(frozen=True, kw_only=True)
class _RewardModelDetails:
    reward_model_adapters: tuple[str, ...] = option(
        (), help="Adapters of the reward model, applied in order."
    )
    reward_model_revision: str | None = option(
        None, help="Branch, tag or commit of the reward model."
    )
    reward_model_quantization_bit: int | None = option(
        None, help="Quantise the reward model, as `quantization_bit` does the policy."
    )

    def model_beside(self, policy: ModelSettings, name: str) -> ModelSettings:
        """Settings for loading the reward model `name` next to that policy."""
        return policy.of_another(
            name,
            self.reward_model_adapters,
            self.reward_model_revision,
            self.reward_model_quantization_bit,
        )


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings(_RewardModelDetails):
    reward_model: str | None = option(
        None,
        help="Reward model to serve: an rm run folder, or any Hugging Face sequence classifier.",
        min_length=1,
    )


@dataclass(frozen=True, kw_only=True)
class RewardSettings(_RewardModelDetails):
    reward_model: tuple[str, ...] = option(
        (),
        help="Reward models, each an rm run folder, a Hugging Face sequence classifier or the URL "
        "of a scoring endpoint.",
    )
    reward_model_type: Literal["lora", "full", "api"] | None = option(
        None,
        help="Kind of reward model. `lora` loads it as an adapter on the policy's base model "
        "(default: as its name and files say).",
    )
    reward_funcs: tuple[str, ...] = option(
        (),
        help=f"Reward functions: your own as file.py:function, and any of {_BUILT_IN_NAMES}.",
        code=True,
    )
    reward_weights: tuple[float, ...] = option(
        (), help="Weight of each reward function, then of each reward model (default: all 1)."
    )
    reward_timeout: float = option(
        60.0,
        help="Seconds that one call of a reward function, `get_reward` or the scheduler may take.",
        gt=0,
    )
    reward_num_workers: int = option(
        4,
        help="Processes that run reward functions, for each worker or replica.",
        ge=1,
    )

    cosine_max_len: int | None = option(
        None,
        help="Completion length at which the `cosine` reward reaches its long-completion value "
        "(default: max_completion_length).",
        ge=1,
    )
    cosine_min_len_value_correct: float = option(
        1.0, help="`cosine` reward of a short, correct completion."
    )
    cosine_max_len_value_correct: float = option(
        0.5, help="`cosine` reward of a long, correct completion."
    )
    cosine_min_len_value_wrong: float = option(
        -0.5, help="`cosine` reward of a short, wrong completion."
    )
    cosine_max_len_value_wrong: float = option(
        0.0, help="`cosine` reward of a long, wrong completion."
    )
    repetition_n_grams: int = option(
        3, help="Size, in words, of the n-grams that the `repetition` reward counts.", ge=1
    )
    repetition_max_penalty: float = option(
        -1.0, help="`repetition` reward of a completion whose n-grams all repeat.", le=0
    )
    soft_max_length: int | None = option(
        None,
        help="Completion length at which the `soft_overlong` reward is -1 (default: "
        "max_completion_length).",
        ge=1,
    )
    soft_cache_length: int | None = option(
        None,
        help="Tokens before `soft_max_length` at which the `soft_overlong` reward starts to fall.",
        ge=1,
    )

    @property
    def count(self) -> int:
        return len(self.reward_funcs) + len(self.reward_model)

    @property
    def loaded_models(self) -> list[str]:
        return [name for name in self.reward_model if not is_url(name)]

    @property
    def names(self) -> list[str]:
        """The names under which the rewards are logged: functions first, then models."""
        given = [name.rpartition(":")[2] for name in self.reward_funcs]
        given += ["api" if is_url(name) else PurePosixPath(name).name for name in self.reward_model]
        names: list[str] = []
        for number, name in enumerate(given, 1):
            names.append(f"{name}_{number}" if name in (*names, *_RESERVED_NAMES) else name)
        return names


def check_rewards(
    rewards: RewardSettings,
    max_completion_length: int,
    has_scheduler: bool = False,
    has_episodes: bool = False,
) -> Unused:
    if "environment" in rewards.reward_funcs and not has_scheduler:
        raise UserError("The reward `environment` needs a `multi_turn_scheduler`.")
    return _check_models(rewards) | _check_functions(rewards, max_completion_length, has_episodes)


def _check_models(rewards: RewardSettings) -> Unused:
    kind, loaded = rewards.reward_model_type, rewards.loaded_models
    if kind == "api" and loaded:
        raise UserError(f"`reward_model_type: api` needs an http(s) URL, and not {loaded[0]}.")
    if kind in ("lora", "full") and len(loaded) < len(rewards.reward_model):
        raise UserError(f"`reward_model` is a URL, so `reward_model_type` cannot be {kind}.")
    details = changed(rewards, "reward_model_adapters", "reward_model_revision")
    if details and len(loaded) > 1:
        raise UserError(f"`{details[0]}` is for one reward model, and there are {len(loaded)}.")
    keys = [] if loaded else [*details, *changed(rewards, "reward_model_quant")]
    keys += [] if rewards.reward_model else changed(rewards, "reward_model_type")
    return dict.fromkeys(keys, "no reward model is loaded")


def _check_functions(
    rewards: RewardSettings, max_completion_length: int, has_episodes: bool
) -> Unused:
    unused: Unused = {}
    for name in rewards.reward_funcs:
        if name not in BUILT_IN_REWARDS and ":" not in name:
            raise UserError(
                f"There is no reward `{name}`. Choose from {_BUILT_IN_NAMES}, or give "
                "your own as file.py:function."
            )
    if rewards.reward_weights and len(rewards.reward_weights) != rewards.count:
        raise UserError(
            f"`reward_weights` needs {rewards.count} weight(s): one for each of `reward_funcs`, "
            "then for each `reward_model`."
        )
    longest = rewards.soft_max_length or max_completion_length
    if (
        "soft_overlong" in rewards.reward_funcs
        and (rewards.soft_cache_length or longest) >= longest
    ):
        raise UserError(f"soft_overlong needs a `soft_cache_length` below {longest}.")
    for name, prefix in BUILT_IN_REWARDS.items():
        if prefix and name not in rewards.reward_funcs:
            unused |= dict.fromkeys(changed(rewards, prefix), f"{name} is not in `reward_funcs`")
    if not (rewards.reward_funcs or has_episodes):
        keys = changed(rewards, "reward_timeout", "reward_num_")
        unused |= dict.fromkeys(keys, "`reward_funcs` is not set")
    return unused
