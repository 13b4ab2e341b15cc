"""HTTP errors in the format of OpenAI's API."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from raytune_llm.errors import UserError, first_line
from raytune_llm.generation.sampler import PromptTooLong

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Connection": "close"},
}


class ApiError(HTTPException):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(status, message)
        self.code, self.param = code, param

    @classmethod
    def from_exception(cls, error: BaseException) -> "ApiError":
        """A user's mistake gives 400. Anything unexpected gives 500, and is logged."""
        match getattr(error, "cause", error):  # Ray wraps what a replica raises
            case ApiError() as cause:
                return cause
            case HTTPException(status_code=status, detail=detail):
                return cls(status, detail)
            case RequestValidationError() as invalid:
                where, message = describe_invalid(invalid.errors())
                return cls(400, message, param=where)
            case PromptTooLong() as cause:
                return cls(400, str(cause), code="context_length_exceeded")
            case UserError() as cause:
                return cls(400, str(cause))
            case cause:
                log.error("A request failed.", exc_info=error)
                return cls(500, first_line(cause or error))

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status_code < 500 else "server_error"
        kind = _TYPES.get(self.status_code, usual)
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status_code, _HEADERS.get(self.status_code))


def describe_invalid(errors: Any) -> tuple[str | None, str]:
    """The field of pydantic's first validation error, and a sentence about it."""
    first = errors[0]
    path = [str(part)[:80] for part in first["loc"] if part != "body"]
    if first["type"] == "json_invalid" or isinstance(first.get("input"), bytes):
        return None, "The body must be JSON, sent as application/json."
    if first["type"] == "extra_forbidden":
        return path[0], f"`{'.'.join(path)}` is not supported."
    if not path:
        return None, f"The body is not valid: {first['msg']}."
    return path[0], f"`{'.'.join(path)}`: {first['msg']}."
