"""A built-in reward as a plain function, to try on completions of one's own."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from raytune_llm.config.online import RolloutSettings
from raytune_llm.config.parse import parse
from raytune_llm.config.rewards import BUILT_IN_REWARDS, RewardSettings, check_rewards
from raytune_llm.errors import UserError
from raytune_llm.rewards.builtin import BuiltIn
from raytune_llm.rewards.calls import InvalidFunction


@dataclass(frozen=True, kw_only=True)
class _Config:
    rewards: RewardSettings
    rollout: RolloutSettings


def reward_function(name: str, /, **keys: Any) -> Callable[..., list[float | None]]:
    """A built-in reward: `f(completions=[...], solution=[...])` gives a score for each completion.

    `keys` are that reward's settings, as `train` takes them. A completion is a text or a list of
    messages, and every other argument is a column, with an item for each completion.
    """
    reward = _built_in(str(name).lower(), keys)
    function = reward.get()
    parameters = inspect.signature(function).parameters.values()
    needed = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]

    def score(completions: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
        if isinstance(completions, str):
            raise UserError("`completions` must be a list. Write [text] for one.")
        if completions is not None:
            columns["completions"] = list(map(_text, completions))
        if lacking := [key for key in needed if key not in columns]:
            raise UserError(f"{reward} needs `{lacking[0]}`, with an item for each completion.")
        try:
            return function(**{k: v for k, v in columns.items() if k in needed or takes_columns})
        except InvalidFunction as error:
            raise UserError(f"{reward} {error}.") from None

    takes_columns = len(needed) < len(parameters)
    score.__name__ = reward.name
    return score


def _built_in(name: str, keys: dict[str, Any]) -> BuiltIn:
    if name not in BUILT_IN_REWARDS:
        raise UserError(f"There is no reward `{name}`. Choose from {', '.join(BUILT_IN_REWARDS)}.")
    config: _Config = parse(_Config, keys | {"reward_funcs": name})
    prefix = BUILT_IN_REWARDS[name]
    own = [each.name for each in fields(RewardSettings) if prefix and each.name.startswith(prefix)]
    own.append("max_completion_length")
    if others := [key for key in keys if key not in own]:
        raise UserError(f"The reward {name} has no `{others[0]}`. It takes {', '.join(own)}.")
    longest = config.rollout.max_completion_length
    check_rewards(config.rewards, longest, has_scheduler=True)
    return BuiltIn(name, config.rewards, longest)


def _text(completion: Any) -> str:
    """A completion as text. Of a list of messages, that is the last one, with its reasoning."""
    match completion:
        case str():
            return completion
        case [*_, {"content": str(content), "reasoning_content": str(reasoning)}]:
            return f"<think>{reasoning}</think>{content}"
        case [*_, {"content": str(content)}]:
            return content
    raise UserError("Each of `completions` must be a text, or a list of messages with `content`.")
