"""Rules for TRL's keys whose meaning depends on other keys, or differs from ours of that name."""

from raytune_llm.config.parse import as_mapping
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import number, one_of, plain, switch

_IS_GDPO = one_of({"sum_then_normalize": False, "normalize_then_sum": True})


def choose_precision(state: Translation) -> None:
    """TRL's `dtype` is that of the weights, and `bf16` that of the computation, as ours is."""
    if "dtype" not in state.keys:
        return
    if "torch_dtype" in state.keys:
        state.drop("dtype", f"`{state.name('torch_dtype')}` sets the precision")
    else:
        state.put("torch_dtype", state.keys.pop("dtype"), "dtype")


def choose_trained_tokens(state: Translation) -> None:
    keys = state.keys
    given = {
        key: switch(key, keys[key])
        for key in ("assistant_only_loss", "completion_only_loss")
        if key in keys
    }
    if state.stage != "sft":
        for key in given:
            state.drop(key, f"the stage is {state.stage}")
    elif "loss_scale" in keys:
        for key in given:
            state.drop(key, "`loss_scale` is set")
    elif any(given.values()):
        for key in given:
            state.skip(key)
    elif "completion_only_loss" in given:
        for key in given:
            del keys[key]
        state.put("loss_scale", "all", "completion_only_loss: false")
    else:  # TRL then decides by the kind of rows
        reason = "the assistant's turns are trained unless `loss_scale` is `all`"
        state.drop("assistant_only_loss", reason)


def check_sft_loss(state: Translation) -> None:
    if state.stage not in ("pt", "sft", "gkd"):
        return
    if (loss := plain(state.keys.get("loss_type"))) in ("nll", "chunked_nll"):
        state.skip("loss_type")
    elif loss == "dft":
        state.refuse(
            "loss_type",
            "DFT is not built in. Give file.py:dft, where `dft(tokens)` returns "
            "`-tokens.log_probs.exp().detach() * tokens.log_probs`.",
        )


def name_text_column(state: Translation) -> None:
    if state.keys.get("dataset_text_field") == "text":
        state.skip("dataset_text_field")
    elif "dataset_text_field" in state.keys:
        others = as_mapping(state.keys.get("columns", {}), "columns")
        state.keys["columns"] = {"text": state.keys.pop("dataset_text_field"), **others}
        state.changes.append("dataset_text_field -> columns.text")


def evaluate_on_test_split(state: Translation) -> None:
    """TRL's scripts take the evaluation rows from `dataset_name` too."""
    keys = state.keys
    evaluates = keys.get("eval_strategy") in ("steps", "epoch")
    has_rows = state.is_on("eval_dataset") or state.is_on("val_size")
    if state.name("dataset") == "dataset_name" and evaluates and not has_rows:
        keys["eval_dataset"], state.original_names["eval_dataset"] = keys["dataset"], "dataset_name"
        if "eval_split" not in keys:
            state.put("eval_split", "test", "eval_strategy")
    elif state.name("eval_split") == "dataset_test_split" and not state.is_on("eval_dataset"):
        state.drop("eval_split", "no split of `dataset_name` is evaluated")


def train_regardless(state: Translation) -> None:
    """`do_train` is false by default in TRL, whose scripts never read it."""
    if state.is_trl and not any(map(state.is_on, ("do_train", "do_eval", "do_predict"))):
        state.drop("do_train", "TRL trains whatever it says")


def order_rows(state: Translation) -> None:
    if "shuffle_dataset" not in state.keys:
        return
    if switch("shuffle_dataset", state.keys["shuffle_dataset"]):
        state.skip("shuffle_dataset")
    elif state.stage == "grpo":
        del state.keys["shuffle_dataset"]
        state.put("disable_shuffling", True, "shuffle_dataset")
    else:  # SFTConfig's is false by default, and its trainer shuffles all the same
        state.drop("shuffle_dataset", "rows are shuffled unless `disable_shuffling` is set")


def leave_sigmoid_unsmoothed(state: Translation) -> None:
    is_trls = state.is_trl and state.name("dpo_label_smoothing") == "label_smoothing"
    is_sigmoid = state.stage == "dpo" and plain(state.keys.get("pref_loss", "sigmoid")) == "sigmoid"
    if is_trls and is_sigmoid and state.is_on("dpo_label_smoothing"):
        reason = "TRL's sigmoid loss ignores it; `dpo_label_smoothing` does smooth that loss"
        state.drop("dpo_label_smoothing", reason)


def choose_advantages(state: Translation) -> None:
    keys = state.keys
    if state.stage != "grpo":
        for key in ("normalize_advantages", "multi_objective_aggregation"):
            state.drop(key, f"the stage is {state.stage}")
    if (key := "normalize_advantages") in keys:  # only RLOOConfig has it
        state.put("scale_rewards", "batch" if switch(key, keys.pop(key)) else "none", key)
        if "advantage_estimator" not in keys:
            state.put("advantage_estimator", "rloo", key)
    if (key := "multi_objective_aggregation") in keys:
        if _IS_GDPO(key, keys[key]):
            del keys[key]
            state.put("scale_rewards", "gdpo", key)
        else:
            state.skip(key)
    if "beta" in keys and "use_bias_correction_kl" in keys and not number("beta", keys["beta"]):
        state.drop("use_bias_correction_kl", "`beta` is 0")


def place_vllm(state: Translation) -> None:
    """TRL's `vllm_mode` is colocate by default, and is read only under `use_vllm`."""
    if not (state.is_trl and "use_vllm" in state.own):
        return
    if not state.is_on("use_vllm") and "vllm_mode" in state.from_peer:
        state.drop("vllm_mode", "`use_vllm` is off")
    elif state.is_on("use_vllm") and "vllm_mode" not in state.keys:
        state.put("vllm_mode", "colocate", "use_vllm")


def report_longer_steps(state: Translation) -> None:
    keys = state.keys
    repeats = plain(keys.get("num_iterations", 1)) != "1"
    samples_more = state.is_on("generation_batch_size") or state.is_on("steps_per_generation")
    if state.is_trl and state.stage == "grpo" and (repeats or samples_more):
        state.changes.append(
            "max_steps and the other steps count rounds of rollouts here, and updates in TRL"
        )
