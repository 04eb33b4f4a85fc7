"""A module for each protocol: a body comes in, and events and errors go out."""

from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Scope

from ..errors import as_api_error
from ..wire import json_response
from . import llama_cpp, messages
from .chat import ChatExchange
from .exchange import Exchange, Question
from .responses import ResponsesExchange
from .text import TextExchange

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": TextExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": messages.MessagesExchange,
    "/infill": llama_cpp.InfillExchange,
}
QUESTIONS: dict[str, Callable[[object], Question]] = {
    "/v1/messages/count_tokens": messages.count_question,
    "/tokenize": llama_cpp.tokenize_question,
    "/detokenize": llama_cpp.detokenize_question,
}


def error_response(scope: Scope, error: Exception) -> Response:
    """In the form of the protocol whose path it is, and otherwise in OpenAI's."""
    protocol = next((each for path, each in EXCHANGES.items() if scope["path"].startswith(path)), ChatExchange)
    error = as_api_error(error, protocol.renamed)
    return json_response(protocol.error_body(error), error.status, error.headers)
