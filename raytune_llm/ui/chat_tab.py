"""The Chat tab: one model, or two side by side. They run in the UI's own process."""

import time
import uuid
from collections.abc import Iterator
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from raytune_llm.data.groups import Message
from raytune_llm.errors import UserError
from raytune_llm.ui import attachments, markup
from raytune_llm.ui.attachments import Attachment
from raytune_llm.ui.conversation import Answer, Conversation, Slot
from raytune_llm.ui.form import Form
from raytune_llm.ui.page import QUIET, Page, Updates
from raytune_llm.ui.submission import Submission

_SIDES = ("Model A", "Model B")
_SAMPLING = ("max_new_tokens", "temperature", "top_p")
_REDRAW_SECONDS = 0.3  # a redraw can cost more processor time than a small model's token

Conversations = list[Conversation]  # one for each side


class ChatTab:
    """All users share the loaded models. Each browser session has its own conversations.

    Handlers change those in place, so an answer in progress sees a Stop or a Clear. Gradio's own
    `cancels` would not do: what the answer has sent by then is drawn after the Clear.
    """

    def __init__(self, page: Page) -> None:
        self._page, labelled = page, page.labels.create
        self._slots = [Slot() for _ in _SIDES]
        if name := page.settings.demo_model:
            self._slots[0].load({"model_name_or_path": name})

        self._message = gr.HTML(render=False, elem_id="message")
        conversations = gr.State([Conversation() for _ in _SIDES])
        self._swapped = gr.State()  # changes when this session loads or unloads a model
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
        with gr.Row(equal_height=True):
            self._question = labelled(gr.Textbox, "Message", elem_id="question", scale=1)
            send = page.button("Send", variant="primary", scale=0, min_width=100)
        with gr.Row():
            system = labelled(gr.Textbox, "System prompt", scale=3)
            sampling = [gr.Textbox(label=key, max_lines=1, elem_id=key) for key in _SAMPLING]
        with gr.Row():
            attach = page.button("Attach an image")
            stop, clear = page.button("Stop"), page.button("Clear")

        _keep_across_reloads(page, [system, *sampling])
        picked, attached = gr.Textbox(visible=False), [self._attached, self._thumbnails]
        attach.click(
            self._attach,
            [picked, self._attached],
            [self._message, *attached],
            js=attachments.PICK_FILE,
            **QUIET,
        )
        shown = [self._message, *self._boxes, *attached]
        on = partial(gr.on, **QUIET)
        inputs = [conversations, self._attached, self._question, system, *sampling]
        sent = [self._question.submit, send.click]
        reply = on(sent, self._reply, inputs, [*shown, self._question])
        # A busy page may miss a streamed redraw: Gradio patches each update into the one before,
        # in place, whether or not that has been drawn. So the last redraw is not streamed.
        reply.then(self._drawn, conversations, self._boxes, **QUIET)
        on(stop.click, _stop, conversations)
        on([clear.click, *(box.clear for box in self._boxes)], self._clear, conversations, shown)
        on([page.app.load, self._swapped.change], self._drawn, conversations, self._boxes)

    def _loader(self, side: int) -> None:
        page = self._page
        with gr.Column(elem_id=f"side-{side}"), page.labels.create(gr.Accordion, _SIDES[side]):
            form = Form(page, "chat", self._message)
            with gr.Row():
                load, unload = page.button("Load", variant="primary"), page.button("Unload")
        form.on(load, partial(self._load, side), self._swapped)
        unload.click(partial(self._unload, side), None, [self._message, self._swapped])

    def _load(self, side: int, submission: Submission) -> Updates:
        self._page.folders.refuse_outside_files(submission.keys)
        self._slots[side].load(submission.keys)
        return {self._swapped: uuid.uuid4().hex}

    def _unload(self, side: int) -> Updates:
        self._slots[side].unload()
        return {self._message: "", self._swapped: uuid.uuid4().hex}

    def _clear(self, conversations: Conversations) -> Updates:
        for each in conversations:
            each.clear()
        return {self._message: ""} | self._drawn(conversations) | self._showing([])

    def _drawn(self, conversations: Conversations) -> Updates:
        """Each side's box, as it should be now."""
        updates = {}
        for side, own in enumerate(conversations):
            own.follow(model := self._slots[side].model)
            names = map(self._page.folders.display_name, model.names if model else [])
            updates[self._boxes[side]] = gr.update(
                value=list(map(_shown, own.turns)),
                label=f"{_SIDES[side][-1]}: {' + '.join(names)}",
                visible=bool(model),
            )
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
        conversations: Conversations,
        attached: list[Attachment],
        question: str,
        system: str,
        *sampling: str,
    ) -> Iterator[Updates]:
        """Streams each model's answer. An error takes the turn back, and restores the message."""
        given = zip(_SAMPLING, sampling, strict=True)
        fields = {key: _number(text) for key, text in given if text and text.strip()}
        turn = {"role": "user", "content": question, "images": [each.image for each in attached]}
        turn["thumbnails"] = _thumbnails(attached)
        answers: list[Answer] = []
        try:
            if not any(slot.model for slot in self._slots):
                raise UserError("Load a model first.")
            if not (question.strip() or attached):
                raise UserError("Type a message.")
            for own, slot in zip(conversations, self._slots, strict=True):
                own.follow(model := slot.model)
                if model:
                    answers.append(own.ask(turn, system, fields))
            drawn = self._drawn(conversations)
            yield _copied(drawn) | {self._message: "", self._question: ""} | self._showing([])
            yield from self._redraws(conversations, answers, drawn)
        except Exception as error:
            for own in conversations:
                own.take_back(answers)
            restored = self._showing(attached) | {self._question: question}
            yield restored | {self._message: markup.error(error)}
            if not isinstance(error, UserError):
                raise
        finally:  # also when the page is closed
            for answer in answers:
                answer.stop()
        yield gr.skip()  # Gradio sends the last update twice, the second time maybe after a Clear

    def _redraws(
        self, conversations: Conversations, answers: list[Answer], drawn: Updates
    ) -> Iterator[Updates]:
        """The boxes that have changed, at intervals, until the answers end or one fails."""
        while any(each.is_running for each in answers) and not any(each.error for each in answers):
            before, drawn = drawn, self._drawn(conversations)
            if changed := {box: now for box, now in drawn.items() if now != before[box]}:
                yield _copied(changed)
            time.sleep(_REDRAW_SECONDS)
        if error := next((each.error for each in answers if each.error), None):
            raise error


def _keep_across_reloads(page: Page, fields: list[gr.Textbox]) -> None:
    store = "(...values) => { localStorage.setItem('raytune-llm-chat', JSON.stringify(values)); }"
    recall = "(...values) => JSON.parse(localStorage.getItem('raytune-llm-chat')) ?? values"
    gr.on([each.change for each in fields], None, fields, js=store, trigger_mode="multiple")
    page.app.load(None, fields, fields, js=recall)


def _stop(conversations: Conversations) -> None:
    for each in conversations:
        each.stop()


def _copied(updates: Updates) -> Updates:
    """Gradio takes the value out of an update that it is given."""
    return {box: dict(update) for box, update in updates.items()}


def _shown(turn: Message) -> Message:
    """Even with Markdown off, gr.Chatbot renders its text as HTML, and dedents its lines."""
    text = escape(turn["content"]).replace("\n", "&#10;")
    return {"role": turn["role"], "content": turn.get("thumbnails", "") + text}


def _thumbnails(attached: list[Attachment]) -> str:
    numbered = enumerate(attached, start=1)
    return "".join(markup.thumbnail(each.thumbnail, f"#{number}") for number, each in numbered)


def _number(text: str) -> Any:
    """Parses a number. Other text is returned as it is, for request validation to reject."""
    try:
        return int(text) if text.strip().isdigit() else float(text)
    except ValueError:
        return text
