"""An example as text, with its trained tokens marked."""

import re
from itertools import groupby
from operator import itemgetter

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Example

Marks = tuple[str, str]
BRACKETS: Marks = ("[[", "]]")
COLOUR: Marks = ("\x1b[4;32m", "\x1b[0m")  # underlined too, so that a trained space shows

# A row's text must not move the cursor or change the colours.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_example(example: Example, template: ChatTemplate, marks: Marks, most: int) -> str:
    """A stretch of more than `most` characters loses its middle."""

    def stretch(ids: list[int]) -> str:
        text = template.tokenizer.decode(ids, skip_special_tokens=False)
        if len(text) > most:
            text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
        return printable(text)

    def marked(completion: Completion) -> str:
        tokens = zip(map(bool, completion.weights), completion.ids, strict=True)
        runs = ((on, stretch([id for _, id in run])) for on, run in groupby(tokens, itemgetter(0)))
        return "".join(text.join(marks) if is_trained else text for is_trained, text in runs)

    return "\n-- and, as a sequence of its own --\n".join(
        stretch(group.prompt) + "\n-- or --\n".join(map(marked, group.completions))
        for group in example.groups
    )


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
