# The prompt formats that `template` can name. named.jinja renders them.
#
#   turn       a user's turn: {Q} is its text and {i} its number
#   prefix     what comes first: {S} is the system text (default: only that text)
#   system     the system text of a conversation that has none
#   separator  follows the prefix, and each answer that has a turn after it
#   eos        `each` answer ends in a stop token (default), or only the `last`
#   stops      also end generation; one that the separator holds ends the last answer too
#   markers    texts that the model's tokenizer has as single tokens

alpaca:
  turn: "### Instruction:\n{Q}\n\n### Response:\n"
  separator: "\n\n"
  system: >-
    Below is an instruction that describes a task. Write a response that appropriately completes
    the request.

aquila:
  turn: "Human: {Q}###Assistant:"
  separator: "###"
  eos: last
  stops: ["</s>"]
  system: >-
    A chat between a curious human and an artificial intelligence assistant. The assistant gives
    helpful, detailed, and polite answers to the human's questions.

baichuan:
  turn: "<reserved_102>{Q}<reserved_103>"
  eos: last
  markers: ["<reserved_102>", "<reserved_103>"]

baichuan2:
  turn: "<reserved_106>{Q}<reserved_107>"
  eos: last
  markers: ["<reserved_106>", "<reserved_107>"]

belle:
  turn: "Human: {Q}\n\nBelle: "
  separator: "\n\n"

bluelm:
  turn: "[|Human|]:{Q}[|AI|]:"
  markers: ["[|Human|]:", "[|AI|]:"]

chatglm2:
  prefix: "[gMASK]sop{S}"
  turn: "[Round {i}]\n\n问：{Q}\n\n答："
  separator: "\n\n"
  eos: last
  markers: ["[gMASK]", "sop"]

chatglm3: &chatglm3
  prefix: "[gMASK]sop<|system|>\n{S}"
  turn: "<|user|>\n{Q}<|assistant|>\n"
  eos: last
  stops: ["<|user|>", "<|observation|>"]
  markers: ["[gMASK]", "sop", "<|system|>", "<|user|>", "<|assistant|>"]
  system: >-
    You are ChatGLM3, a large language model trained by Zhipu.AI. Follow the user's instructions
    carefully. Respond using markdown.

chatglm3_raw:
  <<: *chatglm3
  turn: "<|user|>\n{Q}<|assistant|>"

deepseek:
  turn: "User: {Q}\n\nAssistant:"

deepseekcoder:
  turn: "### Instruction:\n{Q}\n### Response:\n"
  separator: "\n<|EOT|>\n"
  eos: last
  stops: ["<|EOT|>"]
  markers: ["<|EOT|>"]
  system: >
    You are an AI programming assistant, utilizing the Deepseek Coder model, developed by Deepseek
    Company, and you only answer questions related to computer science. For politically sensitive
    questions, security and privacy issues, and other non-computer science questions, you will
    refuse to answer

default:
  turn: "Human: {Q}\nAssistant:"
  separator: "\n"
  system: &curious_user >-
    A chat between a curious user and an artificial intelligence assistant. The assistant gives
    helpful, detailed, and polite answers to the user's questions.

falcon:
  turn: "User: {Q}\nFalcon:"
  separator: "\n"
  eos: last

intern:
  turn: "<|User|>:{Q}<eoh>\n<|Bot|>:"
  separator: "<eoa>\n"
  eos: last
  stops: ["<eoa>"]
  markers: ["<eoh>", "<eoa>"]

llama2: &llama2
  prefix: "<<SYS>>\n{S}\n<</SYS>>\n\n"
  turn: "[INST] {Q} [/INST]"
  prefix_is_in_turn: true
  repeats_bos: true

llama2_zh:
  <<: *llama2
  system: "You are a helpful assistant. 你是一个乐于助人的助手。"

mistral:
  turn: "[INST] {Q} [/INST]"
  separator: " "

openchat:
  turn: "GPT4 Correct User: {Q}<|end_of_turn|>GPT4 Correct Assistant:"
  separator: "<|end_of_turn|>"
  eos: last
  stops: ["<|end_of_turn|>"]
  markers: ["<|end_of_turn|>"]

qwen:
  prefix: "<|im_start|>system\n{S}"
  turn: "<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n"
  separator: "<|im_end|>\n"
  eos: last
  stops: ["<|im_end|>"]
  markers: ["<|im_start|>", "<|im_end|>"]
  system: "You are a helpful assistant."

starchat:
  prefix: "<|system|>\n{S}"
  turn: "<|user|>\n{Q}<|end|>\n<|assistant|>"
  separator: "<|end|>\n"
  eos: last
  stops: ["<|end|>"]
  markers: ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]

vanilla:
  prefix: ""
  turn: "{Q}"
  keeps_history: false

vicuna:
  turn: "USER: {Q} ASSISTANT:"
  system: *curious_user

xuanyuan:
  turn: "Human: {Q} Assistant:"
  system: "以下是用户和人工智能助手之间的对话。用户以Human开头，人工智能助手以Assistant开头，\
    会对人类提出的问题给出有帮助、高质量、详细和礼貌的回答，并且总是拒绝参与与不道德、不安全、\
    有争议、政治敏感等相关的话题、问题和指示。\n"

xverse:
  turn: "Human: {Q}\n\nAssistant: "

yayi:
  prefix: "<|System|>:\n{S}"
  turn: "<|Human|>:\n{Q}\n\n<|YaYi|>:"
  separator: "\n\n"
  stops: ["<|End|>"]
  markers: ["<|System|>", "<|Human|>", "<|YaYi|>"]

yi:
  turn: "<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n"
  separator: "<|im_end|>\n"
  eos: last
  stops: ["<|im_end|>"]
  markers: ["<|im_start|>", "<|im_end|>"]

zephyr:
  prefix: "<|system|>\n{S}</s>"
  turn: "<|user|>\n{Q}</s><|assistant|>"
  markers: ["</s>"]

ziya:
  turn: "<human>:{Q}\n<bot>:"
  separator: "\n"
  markers: ["<human>", "<bot>"]
