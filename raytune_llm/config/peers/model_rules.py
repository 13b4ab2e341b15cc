"""Rules for peers' keys about the model, its chat template and its fine-tuning."""

import re

from raytune_llm.config.model import uses_modelscope
from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.paths import user_path
from raytune_llm.config.peers.refused import REFUSED_TUNERS
from raytune_llm.config.peers.renames import PEFT_ARGUMENTS
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import names, plain, switch

_EXAMPLE_ZERO_FILE = re.compile(r"(?:\./)?examples/deepspeed/ds_z([023]|[23]_offload)_config\.json")


SHIPPED_WITH_THE_MODEL = names(
    """
    aeva atom aya baichuan_m1 bailing bailing_v2 breeze c4ai chatglm4 codegeex4 cohere cpm cpm3 cpm4
    dbrx deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3_1 deepseek_v4 deepseekr1
    devstral dots1 ernie ernie_nothink ernie_thinking exaone falcon_h1 gemma gemma2 gemma3
    gemma3_text gemma3n gemma4 gemma4n glm4 glm4_5 glm4_7 glm4_moe glm5_1 glmz1 gpt gpt_oss granite3
    granite4 hunyuan hunyuan_moe hunyuan_small hy3 hy_v3 index intern2 internlm internlm2 internlm3
    kimi_k2 lfm2 ling ling2 llama llama3 llama3_2 llama4 marco_o1 megrez mimo mimo_rl mimo_v2
    minicpm minicpm5 minimax minimax1 minimax2 minimax_m1 minimax_m2 ministral ministral3
    mistral_2501 mistral_nemo mistral_small moonlight nemotron_h numina olmo olmoe openchat-3.6
    opencoder orion phi phi3 phi4 phi4_mini phi_small qwen2_5 qwen2_5_math qwen3 qwen3_5
    qwen3_5_nothink qwen3_6 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_thinking qwq
    qwq_preview ring2 sailor seed_coder seed_oss skywork skywork_o1 smollm smollm2 solar telechat
    telechat2 yi_coder youtu youtu_llm yuan
    """
)
_MULTIMODAL = re.compile(
    r"\w+_(vl|ocr|omni|audio|vision)(_\w+)?|\w*llava\w*|paligemma\w*|minicpm_[vo]\w*|glm4\w*v"
    r"|pixtral|mllama|intern_s1|idefics3|smolvlm|internvl\w*"
)


def choose_hub(state: Translation) -> None:
    """A token goes only to the hub that the peer would have sent it to."""
    use_hf = state.keys.get("use_hf")
    is_swift = state.is_swift or state.name("model_name_or_path") == "model"
    wants_hf = not is_swift if use_hf is None else switch("use_hf", use_hf)
    if "hub_token" in state.keys:
        ours = "hf_hub_token" if wants_hf else "ms_hub_token"
        if ours in state.keys:
            state.drop("hub_token", f"`{ours}` is set")
        else:
            state.keys[ours], state.original_names[ours] = state.keys.pop("hub_token"), "hub_token"
    if use_hf is None:
        return
    if wants_hf != uses_modelscope():
        state.skip("use_hf")
    else:
        advice = "Unset USE_MODELSCOPE_HUB" if wants_hf else "Set USE_MODELSCOPE_HUB=1"
        state.refuse("use_hf", f"The environment chooses the hub. {advice}.")


def load_full_checkpoint(state: Translation) -> None:
    """Early LLaMA-Factory has one key for adapters and for whole weights."""
    is_whole = state.keys.get("finetuning_type") in ("full", "freeze")
    if is_whole and state.name("adapter_name_or_path") == "checkpoint_dir":
        folders = as_list(state.keys.pop("adapter_name_or_path"))
        if isinstance(folders, list) and len(folders) == 1:
            state.put("model_name_or_path", folders[0], "checkpoint_dir")
        else:
            state.refuse("adapter_name_or_path", "Give one folder of whole weights.")


def choose_tuner(state: Translation) -> None:
    tuner = str(state.keys.get("finetuning_type", "lora"))
    if tuner in REFUSED_TUNERS:
        state.refuse("finetuning_type", f"There is no {tuner} here. {REFUSED_TUNERS[tuner]}")
    elif tuner == "longlora":
        state.put("finetuning_type", "lora", tuner)
        if "shift_attn" not in state.keys:
            state.put("shift_attn", True, tuner)
    elif tuner == "oft" and "oft_target" in state.keys:
        _take_oft_target(state)

    for owner, arguments in PEFT_ARGUMENTS.items():
        for key in [key for key in arguments if key in state.keys]:
            if owner != tuner:
                state.drop(key, f"`finetuning_type` is {tuner}")
                continue
            given = as_mapping(state.keys.get("peft_config", {}), "peft_config")
            state.keys["peft_config"] = {arguments[key]: state.keys.pop(key), **given}
            state.changes.append(f"{key} -> peft_config.{arguments[key]}")


def _take_oft_target(state: Translation) -> None:
    """Every adapter's targets are `lora_target` here. Both keys default to `all`."""
    given, other = plain(state.keys["oft_target"]), plain(state.keys.get("lora_target", "all"))
    if given in ("all", other):
        state.skip("oft_target")
    elif other == "all":
        state.put("lora_target", state.keys.pop("oft_target"), "oft_target")
    else:
        state.refuse("oft_target", "It contradicts `lora_target`. Keep one of them.")


def replace_example_zero_file(state: Translation) -> None:
    """LLaMA-Factory's configs name files of its repository, which say what our presets do."""
    given = str(state.keys.get("deepspeed"))
    if (match := _EXAMPLE_ZERO_FILE.fullmatch(given)) and not user_path(given).exists():
        state.put("deepspeed", f"zero{match[1]}", given)


def upload_export(state: Translation) -> None:
    if state.name("hub_model_id") == "export_hub_model_id" and "push_to_hub" not in state.keys:
        state.put("push_to_hub", True, "export_hub_model_id")


def refuse_scoring_stage(state: Translation) -> None:
    if state.keys.get("stage") == "rm" and "reward_model" in state.own:
        state.refuse("stage", "To score completions, give that model as `reward_model`.")


def use_own_template(state: Translation) -> None:
    """Drops a peer's template name for a model that ships its own chat template."""
    name = str(state.keys.get("template"))
    if name in SHIPPED_WITH_THE_MODEL or _MULTIMODAL.fullmatch(name):
        state.drop("template", f"the model's own chat template takes the place of {name}")
