"""How calls are spelt. A reader takes a text and a position, and gives the values there and where they end.

It raises ValueError if there are none. A value, also for a writer, is an object with a `name` and `arguments`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from .tools import NAME

# Models write real tabs and line breaks inside strings, and what they mean is not in doubt.
DECODER = json.JSONDecoder(strict=False)
_NAME_FIRST = re.compile(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]")
_SPACE = re.compile(r"\s*")


def after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def read_json(text: str, position: int) -> tuple[list[Any], int]:
    """One call, or a list of them."""
    value, end = DECODER.raw_decode(text, after_space(text, position))
    return (value if isinstance(value, list) and value else [value]), end


def read_named_or_json(text: str, position: int) -> tuple[list[Any], int]:
    named = _NAME_FIRST.match(text, position)
    if not named:
        return read_json(text, position)
    arguments, end = DECODER.raw_decode(text, after_space(text, named.end()))
    return [{"name": named[1], "arguments": arguments}], end


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_tagged(calls: Sequence[Any]) -> str:
    return "\n".join(f"<tool_call>\n{write_json(call)}\n</tool_call>" for call in calls)


def write_bare(calls: Sequence[Any]) -> str:
    return "; ".join(write_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls)


def write_named(calls: Sequence[Any]) -> str:
    return "".join(f"[TOOL_CALLS]{call['name']}[ARGS]{write_json(call['arguments'])}" for call in calls)
