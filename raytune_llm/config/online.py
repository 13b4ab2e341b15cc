"""The settings of the stages that sample their own answers."""

from dataclasses import dataclass

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import option


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings:
    reward_model: str | None = option(
        None, help="An rm run folder, or any Hugging Face sequence classifier.", min_length=1
    )
    reward_model_adapters: tuple[str, ...] = option((), help="Its adapters, in order.")
    reward_model_revision: str | None = option(None, help="Its branch, tag or commit.")
    reward_model_quantization_bit: int | None = option(None, help="As `quantization_bit`, for it.")

    def model_beside(self, policy: ModelSettings) -> ModelSettings:
        assert self.reward_model
        return policy.of_another(
            self.reward_model,
            self.reward_model_adapters,
            self.reward_model_revision,
            self.reward_model_quantization_bit,
        )


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(RewardModelSettings):
    reward_model: str = option(
        help="An rm run folder, or any Hugging Face sequence classifier.", min_length=1
    )
    max_completion_length: int = option(512, help="The most tokens in a sampled answer.", ge=1)
    temperature: float = option(0.9, help="Divides the logits, in sampling and training.", gt=0)
    top_p: float = option(1.0, help="Sample from this much of the probability.", gt=0, le=1)
    top_k: int = option(0, help="Sample from this many tokens; 0 is all.", ge=0)


@dataclass(frozen=True, kw_only=True)
class PpoSettings:
    ppo_epochs: int = option(4, help="Passes over each step's rollouts.", ge=1)
    ppo_buffer_size: int = option(
        1, help="Updates in each pass. A step samples this many global batches.", ge=1
    )
    kl_coef: float = option(0.05, help="The weight of the KL penalty.", ge=0)
    cliprange: float = option(0.2, help="How far the probability ratio may leave 1.", gt=0)
    cliprange_value: float = option(0.2, help="How far a value may move in a step.", gt=0)
    vf_coef: float = option(0.1, help="The weight of the value loss.", ge=0)
    gamma: float = option(1.0, help="The discount.", ge=0, le=1)
    lam: float = option(0.95, help="GAE's lambda.", ge=0, le=1)
    missing_eos_penalty: float = option(
        0.0, help="Taken from the score of an answer that did not stop.", ge=0
    )
