"""Keys of the rewards that contradict each other, or that others leave without effect."""

from urllib.parse import urlsplit

from raytune_llm.config.option import Unused, changed
from raytune_llm.config.rewards import BUILT_IN_REWARDS, RewardSettings
from raytune_llm.errors import UserError


def check_rewards(
    rewards: RewardSettings, most_sampled: int, has_scheduler: bool = False
) -> Unused:
    if "environment" in rewards.reward_funcs and not has_scheduler:
        raise UserError("The reward `environment` needs a `multi_turn_scheduler`.")
    return _models(rewards) | _functions(rewards, most_sampled, has_scheduler)


def refuse_password(url: str) -> None:
    try:
        has_password = "@" in urlsplit(url).netloc
    except ValueError as error:
        raise UserError(f"A server's URL is not valid: {error}.") from None
    if has_password:
        raise UserError("A server's URL is saved with the run. Give its key as `server_api_key`.")


def _models(rewards: RewardSettings) -> Unused:
    kind, loaded = rewards.reward_model_type, rewards.loaded_models
    if kind == "api" and loaded:
        raise UserError(f"`reward_model_type: api` needs an http(s) URL, and not {loaded[0]}.")
    if kind in ("lora", "full") and len(loaded) < len(rewards.reward_model):
        raise UserError(f"`reward_model` is a URL, so `reward_model_type` cannot be {kind}.")
    details = changed(rewards, "reward_model_adapters", "reward_model_revision")
    if details and len(loaded) > 1:
        raise UserError(f"`{details[0]}` is for one reward model, and there are {len(loaded)}.")
    idle = [] if loaded else [*details, *changed(rewards, "reward_model_quant")]
    idle += [] if rewards.reward_model else changed(rewards, "reward_model_type")
    return dict.fromkeys(idle, "no reward model is loaded")


def _functions(rewards: RewardSettings, most_sampled: int, has_scheduler: bool) -> Unused:
    unused: Unused = {}
    for name in rewards.reward_funcs:
        if name not in BUILT_IN_REWARDS and ":" not in name:
            raise UserError(
                f"There is no reward `{name}`. Choose from {', '.join(BUILT_IN_REWARDS)}, or give "
                "your own as file.py:function."
            )
    if rewards.reward_weights and len(rewards.reward_weights) != rewards.count:
        raise UserError(
            f"`reward_weights` needs {rewards.count} weight(s): one for each of `reward_funcs`, "
            "then for each `reward_model`."
        )
    longest = rewards.soft_max_length or most_sampled
    if (
        "soft_overlong" in rewards.reward_funcs
        and (rewards.soft_cache_length or longest) >= longest
    ):
        raise UserError(f"soft_overlong needs a `soft_cache_length` below {longest}.")
    for name, prefix in BUILT_IN_REWARDS.items():
        if prefix and name not in rewards.reward_funcs:
            unused |= dict.fromkeys(changed(rewards, prefix), f"{name} is not in `reward_funcs`")
    if not (rewards.reward_funcs or has_scheduler):
        keys = changed(rewards, "reward_timeout", "reward_num_")
        unused |= dict.fromkeys(keys, "`reward_funcs` is not set")
    return unused
