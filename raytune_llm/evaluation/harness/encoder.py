"""lm-eval's requests as token ids, tokenised and truncated as its `hf` backend does it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_MAX_LENGTH
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from raytune_llm.config.benchmark import EvalConfig
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.sampling import GenerationSettings
from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.tokenizer import special_tokens
from raytune_llm.errors import BadRow, UserError
from raytune_llm.evaluation.token_job import Item
from raytune_llm.openai_api.input_processor import InputProcessor
from raytune_llm.openai_api.prompts import render_unfinished
from raytune_llm.serving.batch import Record, find_generation_model

log = logging.getLogger(__name__)

_SAMPLING_KEYS = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "length_penalty"), float),
    **dict.fromkeys(("top_k", "num_beams"), int),
}


class Work(NamedTuple):
    """What one request of lm-eval's takes, and how its records become its response."""

    items: list[Item]
    read: Callable[[list[Record]], Any]


class Encoder(TemplateLM):
    """For one model. It has the methods of an lm-eval model, but they return `Work`."""

    def __init__(self, config: EvalConfig) -> None:
        super().__init__()
        self.config, self.model = config, find_generation_model(config)
        self.tokenizer: Any = self.model.tokenizer.load()
        is_chat = config.harness.apply_chat_template
        if not is_chat and self.tokenizer.chat_template:
            log.info("%s is asked in plain text, without `apply_chat_template`.", self.model.name)
        # In plain text, a template gives only the stop tokens.
        chat = config.chat if is_chat else TemplateSettings(template="default")
        unset = replace(config, chat=chat, generation=GenerationSettings())  # now in `gen_kwargs`
        self.processor = InputProcessor.build(self.model.name, self.model, unset)
        # vLLM needs a position for the last token too.
        positions = self.model.positions or config.benchmark.cutoff_len or DEFAULT_MAX_LENGTH
        positions -= config.sampler.infer_backend == "vllm"
        self.max_length = min(positions, config.benchmark.cutoff_len or positions)
        self._prefix = self.tokenizer.decode(self.prefix_token_id)
        self._special = special_tokens(self.tokenizer.backend_tokenizer)
        self.truncated = 0
        self._seeds = count(config.replicas.seed << 31)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self.model.name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the text ends inside the last message."""
        template = self.processor.template
        try:
            if add_generation_prompt:
                return unescape(template.render(chat_history, add_generation_prompt=True))
            return unescape(render_unfinished(template, chat_history, []))
        except BadRow as error:
            raise UserError(f"The chat template refuses a question: {error.detail}.") from None

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> Any:
        def windows(text: str) -> list[Item]:
            ids = self.tok_encode(text)
            found = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return [self._scoring(*make_disjoint_window(each)) for each in found]

        return [Work(windows(*each.args), _log_prob) for each in requests]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> Any:
        return [self._generating(str(each.task_name), *each.args) for each in requests]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> Any:
        """The method that TemplateLM leaves to a backend."""
        return [
            Work([self._scoring(context, continuation)], _log_prob_and_greedy)
            for _, context, continuation in requests
        ]

    def _scoring(self, context: list[int], continuation: list[int]) -> Item:
        if not (context and 0 < len(continuation) <= self.max_length):
            raise UserError(
                f"Cannot score an answer of {len(continuation)} tokens after {len(context)}. Both "
                f"need a token, and the answer must fit in {self.max_length}."
            )
        ids = self._last(context + continuation, self.max_length + 1)
        return {"prompt": ids, "scored": len(continuation)}

    def _generating(self, task: str, context: str, given: dict[str, Any]) -> Work:
        overrides = self.config.harness.generation_overrides
        if any(key.startswith("max_") for key in overrides):  # the limit has several names
            given = {key: value for key, value in given.items() if not key.startswith("max_")}
        if overrides.get("do_sample") and not given.get("temperature"):  # a greedy task's is 0
            given = given | {"temperature": self.processor.defaults.temperature}
        try:
            keys: Any = dict(normalize_gen_kwargs(given | overrides, DEFAULT_MAX_GEN_TOKS))
            item: Item = {k: kind(keys.pop(k)) for k, kind in _SAMPLING_KEYS.items() if k in keys}
        except (TypeError, ValueError) as error:
            raise UserError(f"The generation settings of {task} are not valid: {error}.") from None
        until = handle_stop_sequences(keys.pop("until"), self.tokenizer.eos_token)
        most, do_sample = keys.pop("max_gen_toks"), keys.pop("do_sample")
        if keys:
            raise UserError(f"{task} generates with `{min(keys)}`, which the sampler lacks.")
        if not 0 < most < self.max_length:
            raise UserError(
                f"{task} generates up to {most} tokens, and {self.model.name} takes "
                f"{self.max_length} in all. Set a `max_new_tokens` that leaves room for the prompt."
            )
        if not do_sample:
            item["temperature"] = 0.0
        elif item.get("num_beams", 1) > 1:
            raise UserError(f"{task} samples with `num_beams`, and a beam search does not sample.")
        think_end = self.config.harness.think_end_token
        stops = [] if think_end else list(filter(None, until))  # reasoning may hold any of them
        special = [id for text, id in self._special.items() if any(s in text for s in stops)]
        item |= {
            "prompt": self._last(self.tok_encode(context), self.max_length - most),
            "max_new_tokens": most,
            "seed": next(self._seeds),
            "stop": stops,
            "stop_ids": [*self.processor.defaults.stop_ids, *special],
        }
        return Work([item], partial(self._text, until))

    def _text(self, until: list[str], records: list[Record]) -> str:
        ids, think_end = records[0]["ids"], self.config.harness.think_end_token
        if think_end in self._special and self._special[think_end] in ids:  # decoding drops it
            ids = ids[len(ids) - ids[::-1].index(self._special[think_end]) :]
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return postprocess_generated_text(text, until, think_end)

    def _last(self, ids: list[int], most: int) -> list[int]:
        self.truncated += len(ids) > most
        return ids[-most:]


def _log_prob(records: list[Record]) -> float:
    return sum(each["log_prob"] for each in records)


def _log_prob_and_greedy(records: list[Record]) -> tuple[float, bool]:
    return records[0]["log_prob"], records[0]["is_greedy"]
