"""The Chat tab: one model, or two side by side. They run in the UI's own process."""

import gc
from collections.abc import Iterator
from functools import partial
from html import escape
from itertools import zip_longest
from typing import Any

import gradio as gr

from raytune_llm.chat import ChatModel
from raytune_llm.data.groups import Message
from raytune_llm.errors import UserError
from raytune_llm.ui import markup
from raytune_llm.ui.form import Form
from raytune_llm.ui.launch import Launch
from raytune_llm.ui.page import Page, Updates

_SIDES = ("Model A", "Model B")
_SAMPLING = ("max_new_tokens", "temperature", "top_p")

Histories = list[list[Message]]  # one for each side


class ChatTab:
    """Everyone who has the page open shares the models, and has a conversation of their own."""

    def __init__(self, page: Page) -> None:
        self._page, labelled = page, page.labels.of
        self._models: dict[int, tuple[str, ChatModel]] = {}
        if name := page.settings.demo_model:
            self._models[0] = name, ChatModel(model_name_or_path=name)

        self._message = gr.HTML(render=False, elem_id="message")
        self._histories = gr.State([[] for _ in _SIDES])
        as_text: dict[str, Any] = {"render_markdown": False, "latex_delimiters": []}
        self._boxes = [
            gr.Chatbot(render=False, buttons=[], elem_id=f"chat-{side}", **as_text)
            for side in range(len(_SIDES))
        ]
        if not page.settings.demo_mode:
            with gr.Row():
                for side in range(len(_SIDES)):
                    self._loader(side)
        with gr.Row():
            for box in self._boxes:
                box.render()
        self._message.render()
        self._question = labelled(gr.Textbox, "Message", submit_btn=True, elem_id="question")
        with gr.Row():
            system = labelled(gr.Textbox, "System prompt", scale=3)
            sampling = [gr.Textbox(label=key, max_lines=1, elem_id=key) for key in _SAMPLING]
        with gr.Row():
            stop, clear = page.button("Stop"), page.button("Clear")

        shown = [self._message, self._histories, *self._boxes]
        inputs = [self._histories, self._question, system, *sampling]
        answering = self._question.submit(
            self._answer, inputs, [*shown, self._question], show_progress="hidden"
        )
        stop.click(None, cancels=[answering])
        clearing = [clear.click, *(box.clear for box in self._boxes)]
        gr.on(clearing, self._cleared, None, shown, cancels=[answering])
        page.app.load(self._cleared, None, shown, show_progress="hidden")

    def _loader(self, side: int) -> None:
        page, shown = self._page, [self._histories, *self._boxes]
        with gr.Column(elem_id=f"side-{side}"), page.labels.of(gr.Accordion, _SIDES[side]):
            form = Form(page, "chat", self._message)
            with gr.Row():
                load, unload = page.button("Load", variant="primary"), page.button("Unload")
        form.on(load, partial(self._load, side), *shown)
        unload.click(partial(self._unload, side), None, [self._message, *shown])

    def _load(self, side: int, launch: Launch) -> Updates:
        self._page.places.refuse_other_files(launch.keys)
        self._unload(side)  # both may not fit
        try:
            model = ChatModel(**launch.keys)
        except UserError as error:
            return self._cleared() | {self._message: markup.error(error)}
        name = str(launch.public.keys.get("model_name_or_path", _SIDES[side]))
        self._models[side] = self._page.places.short(name), model
        return self._cleared()

    def _unload(self, side: int) -> Updates:
        self._models.pop(side, None)
        gc.collect()
        return self._cleared()

    def _cleared(self) -> Updates:
        updates: Updates = {self._message: "", self._histories: [[] for _ in _SIDES]}
        for side, box in enumerate(self._boxes):
            name, _ = self._models.get(side, ("", None))
            updates[box] = gr.update(value=[], label=name, visible=bool(name))
        return updates

    def _answer(
        self, histories: Histories, question: str, system: str, *sampling: str
    ) -> Iterator[Updates]:
        """After an error, the message is still in its box and the conversation is as it was."""
        given = zip(_SAMPLING, sampling, strict=True)
        fields = {key: _number(text) for key, text in given if text and text.strip()}
        models = {side: model for side, (_, model) in self._models.items()}
        asked = {side: [*histories[side], {"role": "user", "content": question}] for side in models}
        answers = dict.fromkeys(models, "")
        try:
            if not models:
                raise UserError("Load a model first.")
            if not question.strip():
                raise UserError("Type a message.")
            streams = [each.stream_chat(asked[n], system, **fields) for n, each in models.items()]
            yield self._showing(histories, asked, answers) | {self._question: ""}
            for pieces in zip_longest(*streams, fillvalue=""):
                answers = {n: answers[n] + piece for n, piece in zip(models, pieces, strict=True)}
                yield self._showing(histories, asked, answers)
        except UserError as error:
            failed = {self._message: markup.error(error), self._question: question}
            yield self._showing(histories, {}, {}) | failed

    def _showing(
        self, histories: Histories, asked: dict[int, list[Message]], answers: dict[int, str]
    ) -> Updates:
        now = [
            [*asked[side], {"role": "assistant", "content": answers[side]}]
            if side in asked
            else own
            for side, own in enumerate(histories)
        ]
        # Even without Markdown, a box takes its text as HTML.
        shown = ([turn | {"content": escape(turn["content"])} for turn in own] for own in now)
        return {self._message: "", self._histories: now} | dict(
            zip(self._boxes, shown, strict=True)
        )


def _number(text: str) -> Any:
    """Other text is left for the request's own check to refuse."""
    try:
        return int(text) if text.strip().isdigit() else float(text)
    except ValueError:
        return text
