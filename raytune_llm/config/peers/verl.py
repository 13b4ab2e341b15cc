"""verl's commonest dotted keys. Any other key under its roots is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from raytune_llm.config.peers import values
from raytune_llm.config.peers.renames import Rename
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import is_off, number, one_of, plain
from raytune_llm.config.syntax import is_null, shown_key
from raytune_llm.config.typos import intended

_ROOTS = ("data", "actor_rollout_ref", "algorithm", "trainer", "custom_reward_function")
_MODEL, _ACTOR, _ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
_PROMPTS, _MINI_BATCH = "data.train_batch_size", f"{_ACTOR}.ppo_mini_batch_size"
_FILE, _FUNCTION = "custom_reward_function.path", "custom_reward_function.name"


def _listed(key: str, value: Any) -> Any:
    """Hydra writes a list as [a,b] or "['a', 'b']"."""
    if not isinstance(value, str):
        return value
    return [item.strip("'\" ") for item in value.strip("[]").split(",")]


def _trackers(key: str, value: Any) -> Any:
    return [name for name in _listed(key, value) if name != "console"]


_LOSSES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo"}
# verl's plain `reinforce_plus_plus` has no group baseline, and ours has.
_ESTIMATORS = {
    "grpo": "grpo",
    "rloo": "rloo",
    "reinforce_plus_plus_baseline": "reinforce_plus_plus",
}
_RENAMES = {
    "data.train_files": Rename("dataset", _listed),
    "data.val_files": Rename("eval_dataset", _listed),
    "data.max_prompt_length": Rename("cutoff_len"),
    "data.max_response_length": Rename("max_completion_length"),
    "data.shuffle": Rename("disable_shuffling", values.inverse),
    f"{_MODEL}.path": Rename("model_name_or_path"),
    f"{_MODEL}.lora_rank": Rename("lora_rank"),
    f"{_MODEL}.lora_alpha": Rename("lora_alpha"),
    f"{_MODEL}.enable_gradient_checkpointing": Rename("gradient_checkpointing"),
    f"{_ACTOR}.optim.lr": Rename("learning_rate"),
    f"{_ACTOR}.optim.weight_decay": Rename("weight_decay"),
    f"{_ACTOR}.grad_clip": Rename("max_grad_norm"),
    f"{_ACTOR}.ppo_epochs": Rename("num_iterations"),
    f"{_ACTOR}.clip_ratio_low": Rename("epsilon"),
    f"{_ACTOR}.clip_ratio_high": Rename("epsilon_high"),
    f"{_ACTOR}.loss_agg_mode": Rename("loss_type", one_of(_LOSSES)),
    f"{_ACTOR}.kl_loss_coef": Rename("beta"),
    f"{_ROLLOUT}.n": Rename("num_generations"),
    f"{_ROLLOUT}.temperature": Rename("temperature"),
    f"{_ROLLOUT}.top_p": Rename("top_p"),
    "algorithm.adv_estimator": Rename("advantage_estimator", one_of(_ESTIMATORS)),
    "trainer.total_epochs": Rename("num_train_epochs"),
    "trainer.total_training_steps": Rename("max_steps"),
    "trainer.save_freq": Rename("save_steps"),
    "trainer.test_freq": Rename("eval_steps"),
    "trainer.val_before_train": Rename("eval_on_start"),
    "trainer.default_local_dir": Rename("output_dir"),
    "trainer.experiment_name": Rename("run_name"),
    "trainer.logger": Rename("report_to", _trackers),
}
# Each of these is accepted with the value that asks for what happens here anyway.
_ALREADY_SO = {
    "data.filter_overlong_prompts": True,
    "data.truncation": "error",
    f"{_ACTOR}.use_kl_loss": True,
    f"{_ACTOR}.kl_loss_type": "low_var_kl",
    f"{_ACTOR}.entropy_coeff": 0,
    "algorithm.use_kl_in_reward": False,
    "trainer.critic_warmup": 0,
}
# By any part of the dotted key.
_IGNORED = {
    name: reason
    for reason, keys in {
        "`max_tokens_per_pass` sizes the micro-batches": (
            "ppo_micro_batch_size_per_gpu log_prob_micro_batch_size_per_gpu use_dynamic_bsz "
            "ppo_max_token_len_per_gpu use_remove_padding"
        ),
        "`deepspeed` shards and offloads the model": "fsdp_config strategy",
        "`infer_backend`, `vllm_config` and `deployments.policy` set up the sampler": (
            "name tensor_model_parallel_size gpu_memory_utilization"
        ),
        "`num_workers` is the number of GPUs that train": "n_gpus_per_node nnodes",
        "a tracker reads its project from its own variable": "project_name",
    }.items()
    for name in values.names(keys)
}


def translate_verl(state: Translation) -> None:
    roots = [root for root in _ROOTS if isinstance(state.keys.get(root), Mapping)]
    given = dict(_leaves({root: state.keys.pop(root) for root in roots}))
    if not given:
        return
    state.is_verl = True
    if state.stage != "grpo":
        state.errors.append("verl's keys are translated only for GRPO. Add `--stage grpo`.")
        return
    _size_batches(state, given)
    _take_defaults(state, given)
    if _FILE in given:
        name = given.pop(_FUNCTION, "compute_score")
        _put(state, "reward_funcs", [f"{given.pop(_FILE)}:{name}"], _FILE)
    for key, value in given.items():
        reasons = [_IGNORED[part] for part in key.split(".") if part in _IGNORED]
        if key.endswith("_freq") and plain(value) == "-1":
            state.ignored[key] = "-1 leaves it to `save_strategy` and `do_eval`"
        elif key in _RENAMES:
            _put(state, _RENAMES[key].ours, _RENAMES[key].convert(key, value), key)
        elif key in _ALREADY_SO and plain(value) == plain(_ALREADY_SO[key]):
            state.redundant.append(key)
        elif key in _ALREADY_SO:
            state.refuse(key, f"Only {str(_ALREADY_SO[key]).lower()} is translated.")
        elif reasons and key != _FUNCTION:
            state.ignored[key] = reasons[0]
        else:
            meant = intended(key, {*_RENAMES, *_ALREADY_SO, _PROMPTS, _MINI_BATCH, _FILE})
            search = "`raytune-llm train --help WORD` searches our keys."
            advice = f"Did you mean `{meant}`?" if meant else search
            state.refuse(shown_key(key), f"That key of verl is not translated. {advice}")


def _leaves(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif not is_null(value):
            yield prefix + key, value


def _put(state: Translation, ours: str, value: Any, key: str) -> None:
    if ours in state.keys:
        state.ignored[key] = f"`{state.name(ours)}` is set"
    else:
        state.keys[ours], state.original_names[ours] = value, key


def _size_batches(state: Translation, given: dict[str, Any]) -> None:
    """verl counts prompts, and we count completions."""
    size = state.keys.get("num_generations", given.get(f"{_ROLLOUT}.n"))
    sampled = "generation_batch_size" if _MINI_BATCH in given else "global_batch_size"
    for key, ours in ((_PROMPTS, sampled), (_MINI_BATCH, "global_batch_size")):
        if key in given:
            prompts = number(key, given.pop(key))
            if size is None:
                state.refuse(key, f"It counts prompts, so it needs `{_ROLLOUT}.n`.")
            else:
                _put(state, ours, prompts * number(f"{_ROLLOUT}.n", size), key)


def _take_defaults(state: Translation, given: dict[str, Any]) -> None:
    """What it means in verl to leave a key out, where that differs from ours."""
    if f"{_ACTOR}.clip_ratio_low" in given:  # `epsilon` alone would set both sides
        given.setdefault(f"{_ACTOR}.clip_ratio_high", 0.2)
    if is_off(given.get(key := f"{_MODEL}.lora_rank")):
        given.pop(key, None)
        if not state.keys.keys() & {"finetuning_type", "lora_rank"}:
            state.put("finetuning_type", "full", f"no {key}")
    if is_off(given.get(key := f"{_ACTOR}.use_kl_loss")):
        given.pop(key, None)
        if given.pop(f"{_ACTOR}.kl_loss_coef", None) is not None:
            state.ignored[f"{_ACTOR}.kl_loss_coef"] = "`use_kl_loss` is off"
        if "beta" not in state.keys:
            state.put("beta", 0, f"no {key}")
    else:
        given.setdefault(f"{_ACTOR}.kl_loss_coef", 0.001)
        is_grpo = plain(given.get("algorithm.adv_estimator", "grpo")) == "grpo"
        if not is_grpo and "kl_in_reward" not in state.keys:  # the others' default is true
            state.put("kl_in_reward", False, key)
