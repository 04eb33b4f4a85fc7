"""What went wrong with a request. Each protocol has its own form for it."""

import logging
import traceback
from collections.abc import Mapping

from kvchat import CacheFullError, KvchatError, UsageError
from kvchat.core.errors import PromptTooLongError
from kvchat.core.naming import spelled
from kvchat.internals import DECLARED

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 500: {"x-should-retry": "false"}}


class ApiError(Exception):
    overflow: PromptTooLongError | None = None

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.type = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.headers = _HEADERS.get(status)


def refusal(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param or 'The body'} {problem}", param or None, code)


def as_api_error(error: Exception, renamed: Mapping[str, str]) -> ApiError:
    """`renamed` has the protocol's own names for options."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KvchatError):
        params = {name: renamed.get(name, name) for name in DECLARED}
        message = spelled(error, lambda named: params.get(named.name) or named.as_key())
        param = next((params[name] for name in error.arguments if name in params), None)
        code = "context_length_exceeded" if isinstance(error, CacheFullError) else None
        converted = ApiError(400 if isinstance(error, UsageError) else 500, message, param, code)
        converted.overflow = error if isinstance(error, PromptTooLongError) else None
        return converted
    # Its message could quote a prompt, so only where it came from is logged.
    log.error("Unexpected %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"Unexpected {type(error).__name__}. The server's log says where.")
