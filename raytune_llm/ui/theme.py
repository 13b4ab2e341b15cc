"""Gradio's default look, with text at a contrast of at least 4.5 in the light and dark modes."""

import gradio as gr

THEME = gr.themes.Default().set(
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_background_fill_hover="*primary_800",
    button_primary_background_fill_hover_dark="*primary_800",
    button_primary_border_color="*primary_700",
    button_primary_border_color_dark="*primary_700",
    button_cancel_background_fill="#b91c1c",
    button_cancel_background_fill_hover="#991b1b",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    body_text_color_subdued="*neutral_600",
    body_text_color_subdued_dark="*neutral_400",
)

CSS = """
#title h1 { white-space: nowrap; font-size: var(--text-xl); }
#title { min-width: max-content !important; }
.rt-unseen { display: none !important; }
.block:has(> .wrap.hide):has(> .html-container > .prose:empty),
.rt-fields:not(:has(.block)) { display: none; }
/* A plot takes the colour of its text once, when it is drawn. */
[id^="curve-"] svg text { fill: var(--body-text-color); }
.info-text { color: var(--body-text-color-subdued) !important; }
/* Equal columns, with the inputs of a row in line. In a row, a checkbox ignores its min_width. */
.rt-fields > .form { display: grid !important; gap: 0 !important;
  grid-template-columns: repeat(auto-fill, minmax(min(260px, 100%), 1fr));
  background: var(--block-background-fill) !important; }
.rt-fields .block > .container { display: flex; flex-direction: column; height: 100%; }
.rt-fields .block > .container > .info-text { flex-grow: 1; }
/* The editor's syntax colours are not the theme's, and most are too pale. */
.cm-content, .cm-content span, .cm-gutters, .cm-gutterElement {
  color: var(--body-text-color) !important; }
button[role="tab"].selected { color: var(--primary-700) !important; }
.dark button[role="tab"].selected { color: var(--primary-400) !important; }
"""
