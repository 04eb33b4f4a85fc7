"""JSON on the wire. It is written in ASCII, since an error may quote a lone surrogate."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream; charset=utf-8"


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")


def event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()
