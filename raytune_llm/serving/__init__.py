"""Serving models: the OpenAI-compatible HTTP API, Ray Serve deployments, and batch inference.

app.py            the Serve application
  http.py         the routes; the protocol itself is the package `openai_api`
    registry.py   from a model's name to its input processor and its deployment
    clients.py    calls to a deployment (deployments.py), retried if a replica is lost
"""
