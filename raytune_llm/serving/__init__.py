"""Serving models: the OpenAI-compatible HTTP API, Ray Serve deployments, and batch inference.

app.py                  the Serve application
  middleware.py         API key, body size and queue limit
  http.py               the routes; their bodies are in schema.py
    registry.py         from a model's name to its input processor and its deployment
    input_processor.py  from messages and sampling fields to the sampler's requests
    images.py           which models see images, and the limits on a request's
    clients.py          calls to a deployment (deployments.py), retried if a replica is lost
    responses.py        from samples to JSON or server-sent events (choices.py)
"""
