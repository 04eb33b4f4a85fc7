"""JSON on the wire. It is written in ASCII, since an error may quote a lone surrogate."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

MAX_BODY_BYTES = 4 << 20


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")


def event(content: Json) -> bytes:
    """One that has a type is named after it, since Anthropic's clients drop an event without a name."""
    name = f"event: {content['type']}\n" if "type" in content else ""
    return f"{name}data: {json.dumps(content)}\n\n".encode()
