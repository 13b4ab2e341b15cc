"""Keys about the model and its tuning whose meaning depends on other keys."""

import re

from raytune_llm.config.model import uses_modelscope
from raytune_llm.config.option import user_path
from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.peers.draft import Draft
from raytune_llm.config.peers.refused import REFUSED_TUNERS
from raytune_llm.config.peers.spellings import PEFT_ARGUMENTS
from raytune_llm.config.peers.untyped import switch

_EXAMPLE_ZERO_FILE = re.compile(r"(?:\./)?examples/deepspeed/ds_z([023]|[23]_offload)_config\.json")


def choose_hub(draft: Draft) -> None:
    """A token goes only to the hub that the peer would have sent it to."""
    use_hf = draft.keys.get("use_hf")
    is_swift = draft.is_swift or draft.name("model_name_or_path") == "model"
    wants_hf = not is_swift if use_hf is None else switch("use_hf", use_hf)
    if "hub_token" in draft.keys:
        ours = "hf_hub_token" if wants_hf else "ms_hub_token"
        if ours in draft.keys:
            draft.drop("hub_token", f"`{ours}` is set")
        else:
            draft.keys[ours], draft.spelled[ours] = draft.keys.pop("hub_token"), "hub_token"
    if use_hf is None:
        return
    if wants_hf != uses_modelscope():
        draft.skip("use_hf")
    else:
        advice = "Unset USE_MODELSCOPE_HUB" if wants_hf else "Set USE_MODELSCOPE_HUB=1"
        draft.refuse("use_hf", f"The environment chooses the hub. {advice}.")


def load_full_checkpoint(draft: Draft) -> None:
    """Early LLaMA-Factory has one key for adapters and for whole weights."""
    is_whole = draft.keys.get("finetuning_type") in ("full", "freeze")
    if is_whole and draft.name("adapter_name_or_path") == "checkpoint_dir":
        folders = as_list(draft.keys.pop("adapter_name_or_path"))
        if isinstance(folders, list) and len(folders) == 1:
            draft.put("model_name_or_path", folders[0], "checkpoint_dir")
        else:
            draft.refuse("adapter_name_or_path", "Give one folder of whole weights.")


def choose_tuner(draft: Draft) -> None:
    tuner = str(draft.keys.get("finetuning_type", "lora"))
    if tuner in REFUSED_TUNERS:
        draft.refuse("finetuning_type", f"There is no {tuner} here. {REFUSED_TUNERS[tuner]}")
    elif tuner == "longlora":
        draft.put("finetuning_type", "lora", tuner)
        if "shift_attn" not in draft.keys:
            draft.put("shift_attn", True, tuner)

    for owner, arguments in PEFT_ARGUMENTS.items():
        for key in [key for key in arguments if key in draft.keys]:
            if owner != tuner:
                draft.drop(key, f"`finetuning_type` is {tuner}")
                continue
            given = as_mapping(draft.keys.get("peft_config", {}), "peft_config")
            draft.keys["peft_config"] = {arguments[key]: draft.keys.pop(key), **given}
            draft.changes.append(f"{key} -> peft_config.{arguments[key]}")


def replace_example_zero_file(draft: Draft) -> None:
    """LLaMA-Factory's configs name files of its repository, which say what our presets do."""
    given = str(draft.keys.get("deepspeed"))
    if (match := _EXAMPLE_ZERO_FILE.fullmatch(given)) and not user_path(given).exists():
        draft.put("deepspeed", f"zero{match[1]}", given)


def upload_export(draft: Draft) -> None:
    if draft.name("hub_model_id") == "export_hub_model_id" and "push_to_hub" not in draft.keys:
        draft.put("push_to_hub", True, "export_hub_model_id")


def refuse_scoring_stage(draft: Draft) -> None:
    if draft.keys.get("stage") == "rm" and "reward_model" in draft.own:
        draft.refuse("stage", "To have answers scored, give that model as `reward_model`.")
