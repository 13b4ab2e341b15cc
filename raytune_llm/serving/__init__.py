"""From messages to the sampler's requests and back; the HTTP API; Ray Serve deployments."""
