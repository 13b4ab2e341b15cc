"""`raytune-llm ui`: one Gradio app. It builds forms from the settings, and submits Ray jobs."""
