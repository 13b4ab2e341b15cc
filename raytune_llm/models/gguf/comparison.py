"""Comparing a GGUF in llama-server with our own model: prompt ids, greedy answers and stopping."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Message, Tool
from raytune_llm.errors import BadRow, UserError, some_of
from raytune_llm.models.gguf.llama_cpp import Server

ANSWER_TOKENS = 48
_NEWEST = 16  # how many of the added tokens are tried
# On the mean gap in log-probs: several times what rounding gives, and well below a wrong weight.
_MAX_GAPS = {"f32": 0.1, "f16": 0.1, "bf16": 0.2, "q8_0": 0.5}
_AWKWARD = "Don't  THEY'RE\t1234567 3.14 naïve Привет 你好 🦙\n\n    f(x_1)!?\r\n/a  end"
# For some tokenizers llama.cpp splits at combining marks by mistake, and no file can change that.
_MARKED = "नमस्ते दुनिया"
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds one to a number.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "description": "The number."}},
            "required": ["a"],
        },
    },
}
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 41}}}
_WITH_A_CALL: list[Message] = [
    {"role": "system", "content": "Use the tools."},
    {"role": "user", "content": "What follows 41?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL | {"id": "call12345"}]},
    {"role": "tool", "content": "42", "tool_call_id": "call12345"},
]

Logits = Callable[[Tensor], Tensor]  # of our model, in float32, for a batch of one row


@dataclass(frozen=True)
class Comparison:
    answers: int
    same_answers: int
    agreement: float  # the share of llama.cpp's greedy tokens that are our choice too
    gap: float  # the mean difference in their log-probs
    other_stops: list[str]  # tokens at which only llama.cpp stops
    caveats: list[str]

    @property
    def figures(self) -> dict[str, float]:
        return {
            "gguf_same_answers": self.same_answers / self.answers,
            "gguf_agreement": self.agreement,
            "gguf_gap": self.gap,
        }

    def __str__(self) -> str:
        others = f", and also at {some_of(self.other_stops)}" if self.other_stops else ""
        return (
            f"In llama.cpp, its prompts have our ids, and it stops at our stop tokens{others}."
            f"\n{self.same_answers} of {self.answers} greedy answers equal ours. We choose "
            f"{self.agreement:.1%} of its tokens too, and their log-probs differ by {self.gap:.2g} "
            "on average."
        ) + "".join(f"\n{each}" for each in self.caveats)


def conversations(template: ChatTemplate, rows: int) -> list[list[Message]]:
    """With text that pre-tokenizers split differently, and the tokens that training has added."""
    added = sorted(template.tokenizer.get_added_tokens_decoder().items())
    words = [token.content for id, token in added if not token.special and id < rows]
    # A marker in a message is escaped here, and is a token in llama.cpp.
    words = [word for word in words if template.escape(word, "user") == word][-_NEWEST:]
    system = {"role": "system", "content": "Answer in one short sentence."}
    earlier = [{"role": "user", "content": _AWKWARD}, {"role": "assistant", "content": "I see."}]
    return [
        [{"role": "user", "content": "Who are you?"}],
        [system, {"role": "user", "content": "What is the capital of France?"}],
        [*earlier, {"role": "user", "content": "What is 17 + 25?"}],
        [{"role": "user", "content": f"Repeat this: a {' b'.join(words)}c"}],
    ]


def compare(
    server: Server, template: ChatTemplate, logits: Logits, rows: int, kind: str
) -> Comparison:
    """Raises UserError for a difference that the type's rounding cannot explain."""
    prompts = [_same_prompt(server, template, each) for each in conversations(template, rows)]
    stops = [id for id in template.stop_ids if id < rows]
    if missed := [template.id_to_token(id) for id in stops if not _stops_at(server, id)]:
        raise UserError(f"llama.cpp does not stop at {some_of(missed)}, so nothing was written.")
    added = sorted(id for id in template.tokenizer.get_added_tokens_decoder() if id < rows)
    tried = sorted({*added[:_NEWEST], *added[-_NEWEST:]}.difference(stops))
    other_stops = [template.id_to_token(id) for id in tried if _stops_at(server, id)]

    banned = partial_characters(template, rows)
    options = {
        "n_predict": ANSWER_TOKENS,
        "n_probs": 1,
        "logit_bias": [[id, False] for id in banned],
    }
    matches, gaps, same = [], [], 0
    for prompt in prompts:
        # One pass over its answer shows whether ours is the same, and goes on where it is not.
        reply = _complete(server, prompt, **options)
        ids = reply["tokens"]
        ours = logits(torch.tensor([prompt + ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)
        theirs = torch.tensor([each["logprob"] for each in reply["completion_probabilities"]])
        gaps.append((ours[range(len(ids)), ids] - theirs).abs())
        ours[:, banned] = -torch.inf
        matches.append(ours.argmax(-1) == torch.tensor(ids))
        same += bool(matches[-1].all()) and (reply["stop_type"] != "eos" or ids[-1] in stops)
    gap = float(torch.cat(gaps).mean())
    if not gap <= _MAX_GAPS.get(kind, float("inf")):
        raise UserError(
            f"In llama.cpp, the GGUF's log-probs differ from ours by {gap:.2g} on average. That is "
            f"too much for {kind}, so nothing was written. Try bf16 or f32, or a newer llama.cpp."
        )
    agreement = float(torch.cat(matches).float().mean())
    return Comparison(len(prompts), same, agreement, gap, other_stops, _caveats(server, template))


def _caveats(server: Server, template: ChatTemplate) -> list[str]:
    """Differences that llama.cpp makes for every file of a model, and that only some uses meet."""
    found = []
    if server.post("/tokenize", content=_MARKED)["tokens"] != template.encode(_MARKED):
        found.append("llama.cpp tokenises text with combining marks, such as Hindi, unlike us.")
    if template.complete_jinja == template.jinja:  # else the saved template has no place for tools
        try:
            _same_prompt(server, template, _WITH_A_CALL, [_TOOL])
        except BadRow:
            pass  # the template refuses the conversation here too
        except UserError:
            found.append("With tools, llama.cpp's prompts differ from those that were trained.")
    return found


def partial_characters(template: ChatTemplate, rows: int) -> list[int]:
    """Tokens that hold only part of a character. llama-server fails if an answer is not UTF-8."""
    texts = template.tokenizer.decode_batch([[id] for id in range(rows)])
    return [id for id, text in enumerate(texts) if "\N{REPLACEMENT CHARACTER}" in text]


def _same_prompt(
    server: Server, template: ChatTemplate, messages: list[Message], tools: Sequence[Tool] = ()
) -> list[int]:
    """As the server's chat route makes it, from the template in the file."""
    ours = template.prompt_ids(messages, tools)
    text = server.post("/apply-template", messages=messages, tools=list(tools))["prompt"]
    theirs = server.post("/tokenize", content=text, add_special=True)["tokens"]
    if theirs != ours:
        at = next(n for n, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
        first, second = (list(map(template.id_to_token, x[at : at + 5])) for x in (ours, theirs))
        raise UserError(
            "llama.cpp would give the model other prompts than it was trained on, so nothing was "
            f"written. From token {at}, ours has {first} and llama.cpp's has {second}. Its chat "
            "template or its tokenizer works differently there; a newer llama.cpp may not."
        )
    return ours


def _stops_at(server: Server, id: int) -> bool:
    return _complete(server, [id], n_predict=2, logit_bias=[[id, 1e6]])["stop_type"] == "eos"


def _complete(server: Server, prompt: list[int], **options: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "samplers": ["temperature"], "cache_prompt": False}
    return server.post("/completion", prompt=prompt, return_tokens=True, **greedy | options)
