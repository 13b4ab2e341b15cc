"""The one path from a conversation to token ids, for training, rollouts, scoring and serving."""

from dataclasses import dataclass
from typing import NamedTuple

import jinja2
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from raytune_llm.data.groups import Message
from raytune_llm.data.rows import BadRow
from raytune_llm.errors import first_line


class Turn(NamedTuple):
    prompt: list[int]  # what the model is given when it serves this turn
    answer: list[int]  # what it should write, with one stop token at the end
    closing: list[int]  # what the template puts after that, such as a newline


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer and a Jinja template. It unpickles without torch, as Ray Data's workers need."""

    origin: str  # the folder or hub id of the tokenizer
    tokenizer: Tokenizer
    jinja: str
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]  # the first one ends an assistant's turn

    def render(self, messages: list[Message], *, to_answer: bool = False) -> str:
        try:
            texts, _ = render_jinja_template(
                [messages],
                chat_template=self.jinja,
                add_generation_prompt=to_answer,
                **self.special_tokens,
            )
        except jinja2.TemplateError as error:
            raise BadRow("refused by the template", first_line(error)) from None
        return texts[0]

    def encode(self, text: str) -> list[int]:
        # The template writes every special token, so the tokenizer must add none.
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        """The text of a sampled answer, without its stop token."""
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self.encode(self.render(messages, to_answer=True))

    def turn(self, messages: list[Message], answer: Message) -> Turn:
        prompt_text = self.render(messages, to_answer=True)
        text = self.render([*messages, answer])
        if not text.startswith(prompt_text):
            raise BadRow(
                "refused by the template",
                "the chat template writes a finished turn differently from the prompt that asks "
                "for it, so training would not match serving",
            )
        prompt, whole = self.encode(prompt_text), self.encode(text)
        if whole[: len(prompt)] == prompt:
            rest = whole[len(prompt) :]
        else:  # a token spans the boundary, which cannot happen when the model writes the answer
            rest = self._encode_continuation(text[len(prompt_text) :])

        stop = self.stop_ids[0]
        if stop not in rest:
            return Turn(prompt, [*rest, stop], [])
        end = len(rest) - rest[::-1].index(stop)
        return Turn(prompt, rest[:end], rest[end:])

    def _encode_continuation(self, text: str) -> list[int]:
        """Encode after a special token, since some tokenizers put a space before a whole text."""
        return self.encode(f"{self.tokenizer.id_to_token(self.stop_ids[0])}{text}")[1:]
