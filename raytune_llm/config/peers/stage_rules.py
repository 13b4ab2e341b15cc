"""Rules for which stage a peer's keys ask for, and for keys whose meaning depends on the stage."""

from collections.abc import Iterable, Mapping
from typing import Any

from raytune_llm.config.inputs import Keys
from raytune_llm.config.option import options_of
from raytune_llm.config.peers.layers import TRAINING_KEYS
from raytune_llm.config.peers.refused import REFUSED_IN_OTHER_STAGES, Refusal, by_key
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import number, plain
from raytune_llm.config.preference import DPO_LOSSES
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import is_null, shown
from raytune_llm.errors import UserError

# A stage and a loss that together are another stage here, with that peer's defaults for it.
_STAGES_AS_LOSSES: dict[tuple[str, str], Keys] = {
    ("dpo", "orpo"): {},
    ("dpo", "simpo"): {"pref_beta": 0.1, "simpo_gamma": 0.5, "cpo_alpha": 0},
    ("cpo", "simpo"): {"pref_beta": 0.1},
}
_AS_ANOTHER_STAGE = {
    "rloo": "Use grpo, with `advantage_estimator: rloo`.",
    "distillation": "Use gkd, with `lmbda: 1`.",
    "reward": "Use rm.",
}
_ADDRESS = ("vllm_server_base_url", "vllm_server_host", "vllm_server_port")
_EVERY_TURN = Refusal("loss_scale", "Each of the model's turns is trained.", ("default",))


def named_stage(layers: Iterable[Mapping[str, Any]]) -> str:
    """The last stage that a layer names, as `stage` or as `rlhf_type`."""
    key, stage = "stage", "sft"
    for layer in layers:
        if spellings := [each for each in ("stage", "rlhf_type") if each in layer]:
            key = min(spellings, key=lambda each: is_null(layer[each]))
            stage = "sft" if is_null(layer[key]) else str(layer[key])
    if stage not in STAGES:
        advice = _AS_ANOTHER_STAGE.get(stage, f"Choose one of: {', '.join(STAGES)}.")
        raise UserError(f"`{key}` cannot be {shown(stage)}. {advice}")
    return stage


def turn_loss_into_stage(state: Translation) -> None:
    stage = _stage_that_runs(state)
    if stage != state.stage:
        cause = f"{state.name('pref_loss')}: {stage}"
        del state.keys["pref_loss"]
        state.put("stage", stage, cause)
        for key, value in _STAGES_AS_LOSSES[str(state.stage), stage].items():
            if key not in state.keys:
                state.put(key, value, cause)


def _stage_that_runs(state: Translation) -> str:
    loss = plain(state.keys.get("pref_loss"))
    return loss if (state.stage, loss) in _STAGES_AS_LOSSES else str(state.stage)


def leave_out_other_stages(state: Translation) -> None:
    """Drops or refuses other stages' keys, since the peers have one set of keys for all stages.

    If no stage is named, such a key may be a mistake, so it is left to fail later.
    """
    if "stage" not in state.keys:
        return
    stage = _stage_that_runs(state)
    own = {*options_of(STAGES[stage]), *(["pref_loss"] if stage != state.stage else [])}
    refusals = by_key(REFUSED_IN_OTHER_STAGES, stage)
    if state.is_on("multi_turn_scheduler"):
        refusals["loss_scale"] = _EVERY_TURN
    for key in [key for key in state.keys if key in (state.from_peer & TRAINING_KEYS) - own]:
        if key in refusals:
            state.apply_refusal(key, refusals[key])
        else:
            state.drop(key, f"the stage is {stage}")

    is_llama_factorys = "pref_loss" in state.from_peer and state.name("pref_loss") == "pref_loss"
    if stage == "kto" and is_llama_factorys and plain(state.keys.get("pref_loss")) in DPO_LOSSES:
        state.drop("pref_loss", "it names a loss of dpo, and the stage is kto")


def ignore_reward_architecture(state: Translation) -> None:
    kind = state.keys.get("reward_model_type", "full")
    if state.is_swift and kind not in ("lora", "full", "api"):
        state.drop("reward_model_type", "a model's config.json gives its architecture")


def divide_rollout(state: Translation) -> None:
    """ms-swift's mini-batches divide a step's rollouts, where `ppo_buffer_size` multiplies them."""
    keys = state.keys
    if "num_mini_batches" not in keys:
        return
    if state.stage != "ppo":
        state.drop("num_mini_batches", f"the stage is {state.stage}")
        return
    if (parts := number("num_mini_batches", keys["num_mini_batches"])) == 1:
        state.skip("num_mini_batches")
        return
    key = "global_batch_size" if state.is_on("global_batch_size") else "gradient_accumulation_steps"
    whole = number(key, keys.get(key, 1))
    if "ppo_buffer_size" in keys or parts < 1 or parts % 1 or whole % parts:
        advice = f"It must divide `{key}`, and it takes the place of `ppo_buffer_size`."
        state.refuse("num_mini_batches", advice)
        return
    del keys["num_mini_batches"]
    state.put("ppo_buffer_size", int(parts), "num_mini_batches")
    state.put(key, int(whole // parts), "num_mini_batches")


def sample_without_peers_server(state: Translation) -> None:
    """A peer's server can be sent whole weights, on several hosts. We send one an adapter."""
    keys = state.keys
    is_server = keys.get("vllm_mode") == "server" and "vllm_mode" in state.from_peer
    if not ((state.is_swift or state.is_trl) and is_server):
        return
    lists = {key: keys[key] for key in _ADDRESS if isinstance(keys.get(key), list)}
    if keys.get("finetuning_type") == "full":
        reason = "a stock server cannot be sent whole weights"
    elif any(len(each) > 1 for each in lists.values()):
        reason = "the adapter cannot be sent to several servers"
    else:
        keys.update({key: each[0] for key, each in lists.items() if each})
        if state.is_swift:
            state.changes.append("vllm_mode: server is `vllm serve` here, and not `swift rollout`")
        return
    for key in [k for k in keys if k.startswith(("use_vllm", "vllm_mode", "vllm_server"))]:
        state.drop(key, f"{reason}, so Ray Serve samples")
