"""Checks of the address that the API or the UI listens on.

Both default to 127.0.0.1. On an address that other machines can reach, they need a secret.
"""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from raytune_llm.config.serve import API_KEY_VARIABLE, ServeConfig
from raytune_llm.errors import UserError


def require_free_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change `host` or `port`."
        ) from None


def require_secret(host: str, secret: str | None, needed: str) -> None:
    """Only on loopback may a server go without one. `needed` says which, and how to set it."""
    if not (secret or is_loopback(host)):
        raise UserError(f"Other machines can reach {host}, so {needed}")


def require_api_key(host: str, key: str | None) -> None:
    needed = f"the API needs a key. Set {API_KEY_VARIABLE} or `api_key`, or listen on 127.0.0.1."
    require_secret(host, key, needed)


def with_api_key(config: ServeConfig, variables: Mapping[str, str]) -> ServeConfig:
    """Takes the key from the environment if the config has none."""
    key = config.api.api_key or variables.get(API_KEY_VARIABLE)
    return replace(config, api=replace(config.api, api_key=key))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def as_in_url(host: str) -> str:
    """An IPv6 address needs brackets."""
    return f"[{host}]" if ":" in host else host
