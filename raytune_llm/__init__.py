"""Fine-tuning, RLHF and serving of language models on Ray.

The names in `__all__` are the public API. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytune_llm.errors import UserError, WorkersLost

if TYPE_CHECKING:
    from raytune_llm.api import check, evaluate, export, infer, sweep, train
    from raytune_llm.chat import ChatModel
    from raytune_llm.data.groups import Completion, Group
    from raytune_llm.environments.agent import Endpoint
    from raytune_llm.environments.scheduler import Episode
    from raytune_llm.evaluation.reward_function import reward_function
    from raytune_llm.losses.own import ScoredTokens
    from raytune_llm.losses.pairs import Pairs
    from raytune_llm.training_client import TrainingClient

__all__ = [
    "ChatModel",
    "Completion",
    "Endpoint",
    "Episode",
    "Group",
    "Pairs",
    "ScoredTokens",
    "TrainingClient",
    "UserError",
    "WorkersLost",
    "check",
    "evaluate",
    "export",
    "infer",
    "reward_function",
    "sweep",
    "train",
]

_MODULES = {
    "ChatModel": "chat",
    "Completion": "data.groups",
    "Endpoint": "environments.agent",
    "Episode": "environments.scheduler",
    "Group": "data.groups",
    "Pairs": "losses.pairs",
    "ScoredTokens": "losses.own",
    "TrainingClient": "training_client",
    "reward_function": "evaluation.reward_function",
}


def __getattr__(name: str) -> Any:
    # Every Ray worker imports this package, so it loads nothing until it is asked to.
    if name in __all__:
        module = _MODULES.get(name, "api")
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
