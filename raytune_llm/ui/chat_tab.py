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
from raytune_llm.ui import attachments, markup
from raytune_llm.ui.attachments import Attachment
from raytune_llm.ui.form import Form
from raytune_llm.ui.page import Page, Updates
from raytune_llm.ui.submission import Submission

_SIDES = ("Model A", "Model B")
_SAMPLING = ("max_new_tokens", "temperature", "top_p")

Histories = list[list[Message]]  # one for each side


class ChatTab:
    """All users share the loaded models. Each browser session has its own conversation."""

    def __init__(self, page: Page) -> None:
        self._page, labelled = page, page.labels.create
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
        self._attached = gr.State([])  # the images of the next message
        self._thumbnails = gr.HTML(elem_id="attached")
        self._question = labelled(gr.Textbox, "Message", submit_btn=True, elem_id="question")
        with gr.Row():
            system = labelled(gr.Textbox, "System prompt", scale=3)
            sampling = [gr.Textbox(label=key, max_lines=1, elem_id=key) for key in _SAMPLING]
        with gr.Row():
            attach = page.button("Attach an image")
            stop, clear = page.button("Stop"), page.button("Clear")

        picked, attached = gr.Textbox(visible=False), [self._attached, self._thumbnails]
        attach.click(
            self._attach,
            [picked, self._attached],
            [self._message, *attached],
            js=attachments.PICK_FILE,
            show_progress="hidden",
        )
        shown = [self._message, self._histories, *self._boxes]
        inputs = [self._histories, self._attached, self._question, system, *sampling]
        answering = self._question.submit(
            self._reply, inputs, [*shown, *attached, self._question], show_progress="hidden"
        )
        stop.click(None, cancels=[answering])
        clearing = [clear.click, *(box.clear for box in self._boxes)]
        gr.on(clearing, self._cleared, None, shown, cancels=[answering])
        gr.on(clearing, partial(self._showing, []), None, attached)
        page.app.load(self._cleared, None, shown, show_progress="hidden")

    def _loader(self, side: int) -> None:
        page, shown = self._page, [self._histories, *self._boxes]
        with gr.Column(elem_id=f"side-{side}"), page.labels.create(gr.Accordion, _SIDES[side]):
            form = Form(page, "chat", self._message)
            with gr.Row():
                load, unload = page.button("Load", variant="primary"), page.button("Unload")
        form.on(load, partial(self._load, side), *shown)
        unload.click(partial(self._unload, side), None, [self._message, *shown])

    def _load(self, side: int, submission: Submission) -> Updates:
        self._page.folders.refuse_outside_files(submission.keys)
        self._unload(side)  # the old and the new model may not fit in memory together
        try:
            model = ChatModel(**submission.keys)
        except UserError as error:
            return self._cleared() | {self._message: markup.error(error)}
        name = str(submission.public.keys.get("model_name_or_path", _SIDES[side]))
        self._models[side] = self._page.folders.display_name(name), model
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

    def _attach(self, uri: str, attached: list[Attachment]) -> Updates:
        try:
            attached = attachments.with_another(attached, uri) if uri else attached
        except UserError as error:
            return {self._message: markup.error(error)}
        return {self._message: ""} | self._showing(attached)

    def _showing(self, attached: list[Attachment]) -> Updates:
        return {self._attached: attached, self._thumbnails: _thumbnails(attached)}

    def _reply(
        self,
        histories: Histories,
        attached: list[Attachment],
        question: str,
        system: str,
        *sampling: str,
    ) -> Iterator[Updates]:
        """Streams each model's reply. An error restores the typed message and the history."""
        given = zip(_SAMPLING, sampling, strict=True)
        fields = {key: _number(text) for key, text in given if text and text.strip()}
        models = {side: model for side, (_, model) in self._models.items()}
        turn = {"role": "user", "content": question, "images": [each.image for each in attached]}
        turn["thumbnails"] = _thumbnails(attached)
        prompts = {side: [*histories[side], turn] for side in models}
        replies = dict.fromkeys(models, "")
        try:
            if not models:
                raise UserError("Load a model first.")
            if not (question.strip() or attached):
                raise UserError("Type a message.")
            streams = [each.stream_chat(prompts[n], system, **fields) for n, each in models.items()]
            emptied = {self._question: ""} | self._showing([])
            yield self._display(histories, prompts, replies) | emptied
            for pieces in zip_longest(*streams, fillvalue=""):
                replies = {n: replies[n] + piece for n, piece in zip(models, pieces, strict=True)}
                yield self._display(histories, prompts, replies)
        except UserError as error:
            failed = {self._message: markup.error(error), self._question: question}
            yield self._display(histories, {}, {}) | failed | self._showing(attached)

    def _display(
        self, histories: Histories, prompts: dict[int, list[Message]], replies: dict[int, str]
    ) -> Updates:
        now = [
            [*prompts[side], {"role": "assistant", "content": replies[side]}]
            if side in prompts
            else own
            for side, own in enumerate(histories)
        ]
        shown = (list(map(_shown, own)) for own in now)
        return {self._message: "", self._histories: now} | dict(
            zip(self._boxes, shown, strict=True)
        )


def _shown(turn: Message) -> Message:
    """Even with Markdown off, gr.Chatbot renders its text as HTML."""
    return {"role": turn["role"], "content": turn.get("thumbnails", "") + escape(turn["content"])}


def _thumbnails(attached: list[Attachment]) -> str:
    return "".join(markup.thumbnail(each.thumbnail) for each in attached)


def _number(text: str) -> Any:
    """Parses a number. Other text is returned as it is, for request validation to reject."""
    try:
        return int(text) if text.strip().isdigit() else float(text)
    except ValueError:
        return text
