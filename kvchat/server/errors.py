"""Errors in OpenAI's form."""

import logging
import traceback

from starlette.responses import Response

from kvchat import CacheFullError, KvchatError, UsageError
from kvchat.core.naming import spelled
from kvchat.internals import DECLARED

from .wire import Json, json_response

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PARAMS = {name: name for name in DECLARED} | {"schema": "response_format"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 500: {"x-should-retry": "false"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KvchatError):
        message = spelled(error, lambda named: _PARAMS.get(named.name) or named.as_key())
        param = next((_PARAMS[name] for name in error.arguments if name in _PARAMS), None)
        code = "context_length_exceeded" if isinstance(error, CacheFullError) else None
        return ApiError(400 if isinstance(error, UsageError) else 500, message, param, code)
    # Its message could quote a prompt, so only where it came from is logged.
    log.error("Unexpected %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"Unexpected {type(error).__name__}. The server's log says where.")
