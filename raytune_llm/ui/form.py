"""A command's form, and the tab that previews and submits it.

A form is rendered again whenever its stage, tuner, section or language changes, or a config is
pasted. A render removes the server's listeners of the one before, and a click that is on its way
would be lost. So the controls report to form.js, and listeners that outlive them read from there.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from raytune_llm.config.stages import STAGES
from raytune_llm.config.titles import TITLES
from raytune_llm.errors import UserError
from raytune_llm.ui import markup
from raytune_llm.ui.fields import COMMON_KEYS, FormField
from raytune_llm.ui.form_state import FormState
from raytune_llm.ui.page import QUIET, Page, Updates, translate
from raytune_llm.ui.submission import TRAINING_COMMANDS, Submission
from raytune_llm.ui.suggestions import Suggestions, model_and_template
from raytune_llm.ui.text import read_other_keys

SCRIPT = Path(__file__).with_name("form.js").read_text(encoding="utf-8")

# Renders run one at a time: each changes Gradio's table of listeners, which the others read.
_IN_ORDER: dict[str, Any] = {
    "concurrency_id": "draw",
    "concurrency_limit": 1,
    "trigger_mode": "always_last",
}
_IN_BROWSER: dict[str, Any] = {"fn": None, **QUIET, "trigger_mode": "multiple"}


class Form:
    def __init__(self, page: Page, command: str, message: gr.HTML) -> None:
        self._page, self.command, self._message = page, command, message
        self.name = f"form-{command}-{sum(each.command == command for each in page.forms)}"
        self.state, self._lang = gr.State(), page.labels.state()
        self.current = gr.State("")  # identifies what would be submitted; empty if nothing could
        with gr.Column(elem_id=self.name):
            inputs, changes = [self.state, self._lang], [self.state.change]
            gr.render(inputs, changes, show_progress="hidden", **_IN_ORDER)(self._render)
            self._fault = gr.HTML(visible=False, elem_id="fault")
        self.stored, edits = gr.Textbox(visible=False), gr.Textbox(visible=False)
        # The browser writes into these two, to trigger their listeners.
        self._edited, self._committed = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        self._with_edits: dict[str, Any] = {
            "inputs": [self.state, edits],
            "js": f"(state) => [state, rtForms.read('{self.name}')]",
        }
        page.forms.append(self)

        listen = partial(gr.on, **self._with_edits, **_IN_ORDER, **QUIET)
        listen(self._committed.change, self._commit, outputs=[self.state, self._fault])
        listen(self._lang.change, _edited, outputs=self.state)
        listen(self._edited.change, self._track, outputs=[self.current, self.stored]).then(
            inputs=self.stored, js=f"(text) => {{ rtForms.store('{self.name}', text); }}", fn=None
        )

    def on(
        self,
        button: gr.Button,
        handler: Callable[[Submission], Updates],
        *outputs: Any,
        on_error: Updates | None = None,
    ) -> None:
        """Gives a button's handler what the form shows. A UserError is shown as the message."""

        def act(state: FormState, edits: str) -> Updates:
            try:
                submission = self._confined(_edited(state, edits)).submission()
                return {self._message: ""} | handler(submission)
            except UserError as error:
                return {self._message: markup.error(error)} | (on_error or {})

        shown = [self._message, *outputs]
        button.click(act, outputs=shown, show_progress_on=self._message, **self._with_edits)

    def _commit(self, state: FormState, edits: str) -> Updates:
        """Renders the form again if it needs other controls, or if the other keys fill it."""
        edited = filled = _edited(state, edits)
        updates: Updates = {self._fault: gr.update(visible=False)}
        try:
            filled = self._confined(edited).filled()
        except UserError as error:
            updates[self._fault] = gr.update(value=markup.error(error), visible=True)
        if filled.layout != state.layout or filled != edited:
            updates[self.state] = filled
        return updates

    def _track(self, state: FormState, edits: str) -> tuple[str, str]:
        edited, current = _edited(state, edits), ""
        with suppress(UserError):
            current = _identity(self._confined(edited).submission())
        return current, edited.for_storage(json.loads(edits)["typing_in"])

    def _confined(self, state: FormState) -> FormState:
        """Translating `system: a.txt` reads that file, and the form would show it."""
        others = read_other_keys(state.other_keys)
        self._page.folders.refuse_outside_files(others)
        if self._page.settings.demo_mode and str(others.get("system")).endswith(".txt"):
            raise UserError("This is a read-only demo.")
        return state

    def _render(self, state: FormState, lang: str) -> None:
        controls = _RenderedForm(self._page, state, lang).controls
        render = f"'{self.name}', '{state.version}'"
        rendered = f"rtForms.rendered({render}, {json.dumps(state.read_at)})"
        mounted = gr.HTML(
            js_on_load=f"{rendered}; setTimeout(() => trigger('submit'));", elem_classes="rt-unseen"
        )
        report = f"(...values) => rtForms.edited({render}, {json.dumps(list(controls))}, values)"
        listen = partial(gr.on, inputs=list(controls.values()), js=report, **_IN_BROWSER)
        selectors = (controls[k] for k in ("stage", "finetuning_type", "section") if k in controls)
        changes = [each.change for each in controls.values()]
        blurs = [each.blur for each in controls.values() if hasattr(each, "blur")]
        listen([mounted.submit, *changes, *blurs], outputs=self._edited)
        commits = [controls["other_keys"].blur, *(each.change for each in selectors)]
        listen(commits, outputs=self._committed)


def _edited(state: FormState, edits: str) -> FormState:
    read = json.loads(edits)
    return replace(state.edited(read["controls"]), read_at=read["at"])


class _RenderedForm:
    """The controls of one render of a form."""

    def __init__(self, page: Page, state: FormState, lang: str) -> None:
        self._folders, self._state, self._lang = page.folders, state, lang
        self._suggestions = Suggestions(page.folders)
        self.controls: dict[str, Any] = {}
        fields = state.fields

        with gr.Row():
            label = translate("Pick a model, a run or a checkpoint", lang)
            models = self._suggestions.models(lang)
            picker = gr.Dropdown(models, value=None, label=label, elem_id="picker", scale=2)
            if state.command in TRAINING_COMMANDS:
                self.controls["stage"] = gr.Dropdown(
                    list(STAGES),
                    value=state.values["stage"],
                    label="stage",
                    elem_id="key-stage",
                    interactive=True,
                )
        common = [key for key in COMMON_KEYS[state.command] if key in fields]
        rest = [entry for key, entry in fields.items() if key not in common]
        # A value that applies is never out of sight.
        given = [e for e in rest if e.key in state.values and e.section.__name__ != state.section]
        self._fields([*(fields[key] for key in common), *given])
        self._more_fields(rest)
        with gr.Row():
            label = translate("Other keys, as YAML or flags; a pasted config fills the form", lang)
            self._box("other_keys", state.other_keys, label=label)
            label = translate("Environment variables, as NAME=value", lang)
            self._box("variables", state.variables, label=label, visible=state.command != "chat")
        if state.note:
            gr.HTML(markup.text(state.note), elem_id="note")

        keys = "model_name_or_path", "template", "adapter_name_or_path"
        picker.change(self._picked, picker, [picker, *(self.controls[k] for k in keys)], **QUIET)
        self._keep_fresh(picker, lambda now, _: now.models(lang))

    def _box(self, name: str, text: str, **more: Any) -> None:
        self.controls[name] = gr.Textbox(
            text, lines=2, elem_id=f"key-{name}", interactive=True, **more
        )

    def _more_fields(self, rest: list[FormField]) -> None:
        """Shows one section at a time: each event costs the browser time for every control."""
        titles = {each.section.__name__: getattr(TITLES[each.section], self._lang) for each in rest}
        chosen = self._state.section if self._state.section in titles else ""
        choices = [("", ""), *((title, name) for name, title in titles.items())]
        label = translate("All other settings", self._lang)
        self.controls["section"] = gr.Dropdown(
            choices, value=chosen, label=label, elem_id="more", interactive=True
        )
        self._fields(entry for entry in rest if entry.section.__name__ == chosen)

    def _fields(self, some: Iterable[FormField]) -> None:
        values = self._state.values
        with gr.Row(elem_classes="rt-fields"):
            for entry in some:
                key = entry.key
                suggested = self._suggestions.of(key, values.get("model_name_or_path"))
                self.controls[key] = entry.control(values.get(key), suggested, self._lang)
                if suggested is not None:
                    self._keep_fresh(self.controls[key], partial(_suggested, key))

    def _keep_fresh(self, dropdown: Any, find: Callable[[Suggestions, str], Any]) -> None:
        """Looks for choices again when the dropdown opens, and sends them if they differ."""
        sent = [value for _, value in dropdown.choices if value]

        def refresh(model: str | None) -> Any:
            choices = find(Suggestions(self._folders), (model or "").strip())
            found = [each[1] if isinstance(each, tuple) else each for each in choices]
            if found == sent:
                return gr.skip()
            sent[:] = found
            return gr.update(choices=choices)

        model = self.controls["model_name_or_path"]
        dropdown.focus(refresh, model, dropdown, **QUIET)

    def _picked(self, name: str | None) -> Any:
        """Empties the picker too, since the fields that it fills may be edited."""
        return (None, *model_and_template(name), []) if name else gr.skip()


def _suggested(key: str, suggestions: Suggestions, model: str) -> Any:
    return suggestions.of(key, model)


def command_tab(page: Page, command: str) -> Form:
    """Builds the Train, Sweep, Evaluate or Export tab: a form with Preview and Start buttons."""
    message = gr.HTML(render=False, elem_id="message")
    form = Form(page, command, message)
    with gr.Row():
        preview = page.button("Preview")
        start = page.button("Start", writes=True, variant="primary")
    message.render()
    with gr.Column(visible=False) as shown:
        with gr.Row():
            create = partial(page.labels.create, gr.Code, show_line_numbers=False, wrap_lines=True)
            line = create("The same as a command", language="shell", elem_id="command")
            config = create("The same as YAML", language="yaml", elem_id="yaml")
        data = gr.HTML(elem_id="data")
    previewed = gr.State("")

    def show(entered: Submission) -> Updates:
        submission = page.folders.resolve(entered)
        submission.validate()
        # In a demo, `check` could download a model or run a file's code.
        checks = command in TRAINING_COMMANDS and not page.settings.demo_mode
        return {
            data: markup.coloured(submission.check_data()) if checks else "",
            previewed: _identity(entered),
            line: submission.as_command(),
            config: submission.as_yaml(),
        }

    def submit(submission: Submission) -> Updates:
        page.require_writable()
        submission = page.folders.resolve(submission)
        submission.validate()
        id = page.jobs.submit(submission)
        return {page.last_started: (submission.folder, id), page.tabs: gr.update(selected="runs")}

    form.on(preview, show, previewed, line, config, data, on_error={previewed: ""})
    form.on(start, submit, page.last_started, page.tabs, previewed, on_error={previewed: ""})
    # Compared, not hidden on each edit: a slow preview may arrive after one.
    gr.on(
        [previewed.change, form.current.change],
        lambda then, now: gr.update(visible=bool(then) and then == now),
        [previewed, form.current],
        shown,
        **_IN_ORDER,
        **QUIET,
    )
    return form


def _identity(submission: Submission) -> str:
    return json.dumps(vars(submission), sort_keys=True)
