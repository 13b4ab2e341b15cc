"""The tabs that start a job: Train, Sweep, Evaluate and Export."""

import gradio as gr

from raytune_llm.ui import markup
from raytune_llm.ui.form import Form
from raytune_llm.ui.launch import TRAINS, Launch
from raytune_llm.ui.page import Page, Updates


def starting_tab(page: Page, command: str) -> Form:
    message = gr.HTML(render=False, elem_id="message")
    form = Form(page, command, message)
    with gr.Row():
        preview = page.button("Preview")
        start = page.button("Start", writes=True, variant="primary")
    message.render()
    with gr.Row(visible=False) as shown:
        line = page.labels.of(gr.Code, "The same as a command", language="shell", elem_id="command")
        config = page.labels.of(gr.Code, "The same as YAML", language="yaml", elem_id="yaml")
    data = gr.HTML(elem_id="data")

    def show(launch: Launch) -> Updates:
        launch = page.places.settle(launch)
        launch.validate()
        # In a demo, `check` could download a model or run a file's code.
        checks = command in TRAINS and not page.settings.demo_mode
        return {
            data: markup.coloured(launch.check_data()) if checks else "",
            shown: gr.update(visible=True),
            line: launch.as_command(),
            config: launch.as_yaml(),
        }

    def submit(launch: Launch) -> Updates:
        page.require_writable()
        launch = page.places.settle(launch)
        launch.validate()
        id = page.jobs.submit(launch)
        return {page.watched: (launch.folder, id), page.tabs: gr.update(selected="runs")}

    form.on(preview, show, shown, line, config, data)
    form.on(start, submit, page.watched, page.tabs)
    return form
