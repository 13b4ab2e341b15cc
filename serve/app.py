# serve run serve/app.py
#
# Serves the config that RAYTUNE_LLM_CONFIG names, else the demo's models.
# `serve run` reads any file as YAML, so this one is both YAML and Python.
applications: [{"name": "llm", "import_path": "raytune_llm.serving.app:app"}]  # noqa: F722, F821
http_options: {"host": "127.0.0.1"}  # noqa: F722, F821
if __name__:
    from raytune_llm.serving.app import app  # noqa: F401
