"""The peers' names of chat formats that we keep no copy of, since each model ships its own."""

import re

from raytune_llm.config.peers.draft import Draft
from raytune_llm.config.peers.refused import TEXT_ONLY
from raytune_llm.config.peers.untyped import names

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
    r"|pixtral|mllama|intern_s1"
)


def use_own_template(draft: Draft) -> None:
    name = str(draft.keys.get("template"))
    if _MULTIMODAL.fullmatch(name):
        draft.refuse("template", f"{name} is a multimodal format. {TEXT_ONLY}")
    elif name in SHIPPED_WITH_THE_MODEL:
        draft.drop("template", f"the model's own chat template takes the place of {name}")
