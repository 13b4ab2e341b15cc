"""A command's form. It is drawn anew when its stage, tuner, section or language changes."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from raytune_llm.config.choices import as_choice
from raytune_llm.config.peers.untyped import plain
from raytune_llm.config.stages import STAGES
from raytune_llm.config.titles import TITLES
from raytune_llm.config.zero import PRESETS
from raytune_llm.evaluation.benchmark_files import HUB_IDS
from raytune_llm.hub import catalogue
from raytune_llm.hub.repo import default_hub
from raytune_llm.ui.fields import Entry
from raytune_llm.ui.launch import TRAINS, Launch
from raytune_llm.ui.layout import COMMON, entries
from raytune_llm.ui.page import Page, Updates, errors_in
from raytune_llm.ui.runs import trained_models
from raytune_llm.ui.text import as_yaml, read_other_keys, read_variables, write_variables
from raytune_llm.ui.words import say

# A drawing changes Gradio's table of listeners, which the others would be reading.
_IN_TURN: dict[str, Any] = {
    "concurrency_id": "draw",
    "concurrency_limit": 1,
    "show_progress": "hidden",
}


@dataclass(frozen=True)
class Held:
    """What was typed. A value stays while another stage hides its field."""

    values: dict[str, Any]
    other_keys: str = ""
    variables: str = ""
    section: str = ""  # the one whose further fields are shown
    edition: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __hash__(self) -> int:
        """Gradio draws the form when this changes, and what was typed since may differ."""
        return hash(self.edition)


def blank() -> Held:
    return Held({"log_completions": "true"})  # the Runs tab shows them


class _Action(NamedTuple):
    button: gr.Button
    handler: Callable[[Launch], Updates]
    outputs: list[Any]


class Form:
    def __init__(self, page: Page, command: str, message: gr.HTML) -> None:
        self._page, self._command, self._message = page, command, message
        self._actions: list[_Action] = []
        self.held = gr.State()
        self._lang = page.labels.state()
        gr.render([self.held, self._lang], [self.held.change], **_IN_TURN)(self._draw)
        page.held.append(self.held)

    def on(self, button: gr.Button, handler: Callable[[Launch], Updates], *outputs: Any) -> None:
        self._actions.append(_Action(button, handler, [self._message, *outputs]))

    def holding(self, launch: Launch) -> Held:
        """A key that has no field goes to the box for other keys."""
        keys = {key: as_choice(key, value) for key, value in launch.keys.items()}
        chosen = {"finetuning_type": plain(keys.get("finetuning_type", "lora"))}
        if keys.get("stage") in list(STAGES):
            chosen["stage"] = keys.pop("stage")
        values = {key: keys.pop(key) for key in entries(self._command, chosen) if key in keys}
        others = as_yaml(keys) if keys else ""
        return Held(chosen | values, others, write_variables(launch.variables))

    def _draw(self, held: Held, lang: str) -> None:
        drawn = _Drawn(self._page, self._command, held, lang)
        inputs = drawn.inputs

        def act(handler: Callable[[Launch], Updates], given: dict[Any, Any]) -> Updates:
            return handler(drawn.launch(given))

        triggers = [self._lang.change, *(each.change for each in drawn.deciding)]
        gr.on(triggers, drawn.read, inputs, self.held, **_IN_TURN)
        for button, handler, outputs in self._actions:
            guarded = errors_in(self._message)(partial(act, handler))
            button.click(guarded, inputs, outputs, show_progress_on=self._message)


class _Drawn:
    """The controls of one drawing."""

    def __init__(self, page: Page, command: str, held: Held, lang: str) -> None:
        self._page, self._command, self._held, self._lang = page, command, held, lang
        self._entries = entries(command, held.values)
        self._controls: dict[str, Any] = {}
        self._trained = trained_models(page.places.saves)
        self._datasets = page.places.datasets()
        self._stage: Any = None

        with gr.Row():
            picker = self._model_picker()
            if command in TRAINS:
                stage = held.values.get("stage", "sft")
                self._stage = gr.Dropdown(
                    list(STAGES), value=stage, label="stage", elem_id="key-stage", interactive=True
                )
        self._fields(self._entries[key] for key in COMMON[command] if key in self._entries)
        self._section = self._more_fields()
        with gr.Row():
            label = say("Other keys, as YAML or flags; they win over the fields", lang)
            self._other_keys = gr.Textbox(held.other_keys, label=label, lines=2)
            label = say("Environment variables, as NAME=value", lang)
            is_job = command != "chat"
            self._variables = gr.Textbox(held.variables, label=label, lines=2, visible=is_job)

        keys = "model_name_or_path", "template", "adapter_name_or_path"
        path, template, adapters = (self._controls[key] for key in keys)
        picker.change(self._picked, picker, [path, template, adapters], show_progress="hidden")
        path.blur(self._earlier_runs, path, adapters, show_progress="hidden")

    @property
    def deciding(self) -> list[Any]:
        chosen = [self._stage, self._controls["finetuning_type"]] if self._stage else []
        return [self._section, *chosen]

    @property
    def inputs(self) -> set[Any]:
        return {*self._controls.values(), *self.deciding, self._other_keys, self._variables}

    def read(self, given: dict[Any, Any]) -> Held:
        typed = {key: self._entries[key].typed(given[each]) for key, each in self._controls.items()}
        if self._stage:
            typed["stage"] = given[self._stage]
        values = {k: v for k, v in (self._held.values | typed).items() if v is not None}
        texts = (given[each] or "" for each in (self._other_keys, self._variables, self._section))
        return Held(values, *texts)

    def launch(self, given: dict[Any, Any]) -> Launch:
        held = self.read(given)
        shown = entries(self._command, held.values)
        others = read_other_keys(held.other_keys)
        keys = {"stage": held.values["stage"]} if self._stage and "rlhf_type" not in others else {}
        order = dict.fromkeys([*self._controls, *shown])
        keys |= {
            k: shown[k].parsed(held.values[k]) for k in order if k in shown and k in held.values
        }
        launch = Launch(self._command, keys | others)
        return replace(launch, variables=read_variables(held.variables))

    def _more_fields(self) -> Any:
        """One section at a time: each event costs the browser time for every control there is."""
        rest = [entry for key, entry in self._entries.items() if key not in self._controls]
        titles = {each.section.__name__: getattr(TITLES[each.section], self._lang) for each in rest}
        chosen = self._held.section if self._held.section in titles else ""
        choices = [("", ""), *((title, name) for name, title in titles.items())]
        label = say("All other settings", self._lang)
        picker = gr.Dropdown(choices, value=chosen, label=label, elem_id="more", interactive=True)
        self._fields(entry for entry in rest if entry.section.__name__ == chosen)
        return picker

    def _fields(self, some: Iterable[Entry]) -> None:
        with gr.Row():
            for entry in some:
                value, suggested = self._held.values.get(entry.key), self._suggested(entry.key)
                self._controls[entry.key] = entry.control(value, suggested, self._lang)

    def _suggested(self, key: str) -> list[str] | None:
        return {
            "dataset": self._datasets,
            "eval_dataset": self._datasets,
            "task": [*HUB_IDS, *self._datasets],
            "deepspeed": list(PRESETS),
            "adapter_name_or_path": self._adapters_of(self._held.values.get("model_name_or_path")),
            "reward_model": [k for k, v in self._trained.items() if v["config"]["stage"] == "rm"],
        }.get(key)

    def _model_picker(self) -> Any:
        runs = [(self._page.places.short(name), name) for name in self._trained]
        known = [(entry.name, entry.name) for entry in catalogue.entries()]
        label = say("Pick a model or a finished run", self._lang)
        return gr.Dropdown([*runs, *known], value=None, label=label, elem_id="picker", scale=2)

    def _picked(self, name: str | None) -> Any:
        if not name:
            return gr.skip()
        entry = None if name in self._trained else catalogue.look_up(name)
        path = (getattr(entry, default_hub()) or entry.hf) if entry else name
        adapters = gr.update(choices=self._adapters_of(path), value=[])
        return path, entry.template if entry else "", adapters

    def _earlier_runs(self, path: str) -> Any:
        return gr.update(choices=self._adapters_of(path.strip()))

    def _adapters_of(self, model: Any) -> list[str]:
        return [
            name
            for name, run in self._trained.items()
            if model in (run["base_model"], run["config"]["model_name_or_path"])
            and run["config"]["finetuning_type"] not in ("full", "freeze")
        ]
