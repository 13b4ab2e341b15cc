"""Keys of `serve`, `chat` and `infer` that contradict each other, or that others leave idle."""

from raytune_llm.config.checks import warn_of_unused
from raytune_llm.config.model_checks import (
    check_bits,
    check_generation,
    check_sampler,
    unused_in_model,
)
from raytune_llm.config.option import Unused, changed, output_path, user_path
from raytune_llm.config.serve import InferConfig, ServeConfig, SpeakingConfig
from raytune_llm.errors import UserError


def check_speaking(config: SpeakingConfig) -> None:
    check_bits(config)
    if config.generation.num_beams > 1 and config.sampler.infer_backend == "vllm":
        raise UserError("`num_beams` cannot be used with vLLM.")
    unused = unused_in_model(config.model) | check_sampler(config.sampler)
    warn_of_unused(unused | check_generation(config.generation))


def check_infer(config: InferConfig) -> None:
    if not config.data.dataset:
        raise UserError("`dataset` is required: the rows to answer.")
    if "://" in config.infer.output_file:
        raise UserError("`output_file` cannot be a URI. Give a path on a disk.")
    output_path("output_file", config.infer.output_file)
    check_speaking(config)


def check_serving(config: ServeConfig) -> None:
    check_speaking(config)
    if (folder := config.api.adapter_dir) and not user_path(folder).is_dir():
        raise UserError(f"`adapter_dir` {user_path(folder)} is not a folder.")
    unused: Unused = {}
    if not config.reward.reward_model:
        idle = changed(config.reward) + changed(config.serving.deployments, "reward")
        unused |= dict.fromkeys(idle, "`reward_model` is not set")
    if not config.ref.is_own_model:
        idle = changed(config.ref) + changed(config.serving.deployments, "reference")
        unused |= dict.fromkeys(idle, "`ref_model` is not set")
    for name, role in vars(config.serving.deployments).items():
        if name in ("teacher", "functions") and changed(role):
            raise UserError(f"`deployments.{name}` is for training.")
        if role.local:
            raise UserError(f"`deployments.{name}.local` is for training. A server has no workers.")
        if role.fewest == role.most and changed(role, "target_"):
            unused[f"deployments.{name}.target_requests"] = "`num_replicas` is not a range"
    warn_of_unused(unused)
