"""OpenAI's protocol, without Ray. `serve` speaks it, and so does the endpoint of a user's agent.

routes.py             what both have: errors, the list of models, and reading a chat request
  middleware.py       API key, body size and queue limit
  schema.py           the requests' bodies
  input_processor.py  from messages and sampling fields to the sampler's requests
  images.py           which models see images, and the limits on a request's
  responses.py        from samples to JSON or server-sent events (choices.py)
"""
