"""An HTTP server that a run calls for rewards, a teacher's log-probs, or rollouts."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

import urllib3

from raytune_llm.errors import UserError, first_line

log = logging.getLogger(__name__)

_RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TIMEOUT = urllib3.Timeout(connect=10, read=1800)  # long completions may queue for long
_MAX_BACKOFF_SECONDS = 15
_POOL = urllib3.PoolManager(maxsize=64, timeout=_TIMEOUT, retries=False)


class RequestRejected(UserError):
    """The server answered with an error status that a retry would not change."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ExternalServer:
    role: str
    url: str
    retry_seconds: float  # how long it may be down before the run fails
    key: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"The {self.role} server at {self.url}"

    def json(self, route: str, body: Any = None) -> Any:
        response = self.call(route, body)
        try:
            return response.json()
        except ValueError:
            raise self.bad_response(response.data) from None

    def bad_response(self, response: object) -> UserError:
        return UserError(f"{self} gave an answer of another form than is needed: {response!r:.300}")

    def call(
        self, route: str, body: Any = None, no_retry_status: int | None = None
    ) -> urllib3.BaseHTTPResponse:
        """A POST or, without a body, a GET. Transient failures are retried with backoff."""
        url = self.url.rstrip("/").removesuffix("/v1") + route if route else self.url
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method, backoff, down_since = "GET" if body is None else "POST", 0.25, None
        while True:
            try:
                response = _POOL.request(method, url, json=body, headers=headers)
            except urllib3.exceptions.HTTPError as error:
                cause = first_line(error.__cause__ or error)
            else:
                if response.status == 200:
                    return response
                cause = f"status {response.status}, {response.data.decode(errors='replace')!r:.400}"
                if response.status not in _RETRIED_STATUSES - {no_retry_status}:
                    raise RequestRejected(
                        f"{self} refused {route or 'a call'}: {cause}", response.status
                    )
            if down_since is None and self.retry_seconds:
                log.warning(
                    "%s does not answer (%s). Trying for %g s.", self, cause, self.retry_seconds
                )
            down_since = down_since or time.monotonic()
            if (left := down_since + self.retry_seconds - time.monotonic()) <= 0:
                raise UserError(f"{self} has not answered for {self.retry_seconds:g} s: {cause}")
            time.sleep(min(backoff, left))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
