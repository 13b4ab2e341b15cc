"""The address that a server of ours listens on."""

import ipaddress
import socket
from contextlib import suppress

from raytune_llm.errors import UserError


def require_free_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change `host` or `port`."
        ) from None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def as_in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
