"""The settings that say how an answer is scored."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import is_url, option

# Each built-in reward, and how the keys that only it reads start.
BUILT_IN_REWARDS = {
    "accuracy": None,
    "format": None,
    "cosine": "cosine_",
    "repetition": "repetition_",
    "soft_overlong": "soft_",
    "environment": None,
}
SCHEDULER = "multi_turn_scheduler"
# A reward's name is also a column beside these.
_TAKEN = (SCHEDULER, "step", "row", "prompt", "completion", "total_reward", "advantages", "failure")


@dataclass(frozen=True, kw_only=True)
class _RewardModelDetails:
    reward_model_adapters: tuple[str, ...] = option((), help="Its adapters, in order.")
    reward_model_revision: str | None = option(None, help="Its branch, tag or commit.")
    reward_model_quantization_bit: int | None = option(None, help="As `quantization_bit`, for it.")

    def model_beside(self, policy: ModelSettings, name: str) -> ModelSettings:
        return policy.of_another(
            name,
            self.reward_model_adapters,
            self.reward_model_revision,
            self.reward_model_quantization_bit,
        )


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings(_RewardModelDetails):
    reward_model: str | None = option(
        None, help="An rm run folder, or any Hugging Face sequence classifier.", min_length=1
    )


@dataclass(frozen=True, kw_only=True)
class RewardSettings(_RewardModelDetails):
    reward_model: tuple[str, ...] = option(
        (),
        help="Any of: an rm run folder, a Hugging Face sequence classifier, a score route's URL.",
    )
    reward_model_type: Literal["lora", "full", "api"] | None = option(
        None, help="`lora` puts it on the policy's base (default: as its name and files say)."
    )
    reward_funcs: tuple[str, ...] = option(
        (), help=f"Any of {', '.join(BUILT_IN_REWARDS)}, and your own as file.py:function."
    )
    reward_weights: tuple[float, ...] = option(
        (), help="A weight for each function, then for each model (default: all 1)."
    )
    reward_timeout: float = option(
        60.0, help="Seconds that a call of a reward function or a scheduler may take.", gt=0
    )
    reward_num_workers: int = option(
        4, help="The processes that run them, for each worker or replica.", ge=1
    )

    cosine_max_len: int | None = option(
        None, help="The length at which `cosine` ends (default: max_completion_length).", ge=1
    )
    cosine_min_len_value_correct: float = option(1.0, help="Its value for a short, right answer.")
    cosine_max_len_value_correct: float = option(0.5, help="For a long, right one.")
    cosine_min_len_value_wrong: float = option(-0.5, help="For a short, wrong one.")
    cosine_max_len_value_wrong: float = option(0.0, help="For a long, wrong one.")
    repetition_n_grams: int = option(3, help="The words in a run that `repetition` counts.", ge=1)
    repetition_max_penalty: float = option(-1.0, help="Its value if all runs repeat.", le=0)
    soft_max_length: int | None = option(
        None,
        help="The length at which `soft_overlong` is -1 (default: max_completion_length).",
        ge=1,
    )
    soft_cache_length: int | None = option(
        None, help="How many tokens before that it starts to fall.", ge=1
    )

    @property
    def count(self) -> int:
        return len(self.reward_funcs) + len(self.reward_model)

    @property
    def loaded_models(self) -> list[str]:
        return [name for name in self.reward_model if not is_url(name)]

    @property
    def names(self) -> list[str]:
        """Those of the functions, then of the models, as they are logged."""
        given = [name.rpartition(":")[2] for name in self.reward_funcs]
        given += ["api" if is_url(name) else PurePosixPath(name).name for name in self.reward_model]
        names: list[str] = []
        for number, name in enumerate(given, 1):
            names.append(f"{name}_{number}" if name in (*names, *_TAKEN) else name)
        return names
