"""From sampled ids to the text that rewards read, in training and in `eval` alike."""

from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.rewards.reasoning import DELIMITERS, opened_by

_CUE_TOKENS = 48  # enough for any delimiter, at a token for each byte


class CompletionDecoder:
    """Of the special tokens, it keeps those that mark reasoning and tool calls."""

    def __init__(self, template: ChatTemplate) -> None:
        self.format = find_reply_format(template)
        self._tokenizer = template.tokenizer
        delimiters = " ".join([*DELIMITERS, *DELIMITERS.values()])
        self._hidden = {
            id
            for id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special and token.content not in delimiters
        } - self.format.special_ids

    def text(self, prompt: list[int], ids: list[int], stopped: bool) -> str:
        """A whole turn. It starts with `<think>` also where the prompt has written that."""
        cue = self._tokenizer.decode(prompt[-_CUE_TOKENS:], skip_special_tokens=False)
        return opened_by(cue) + self.continuation(ids, stopped)

    def continuation(self, ids: list[int], stopped: bool) -> str:
        shown = [id for id in ids[: -1 if stopped else None] if id not in self._hidden]
        return self._tokenizer.decode(shown, skip_special_tokens=False)
