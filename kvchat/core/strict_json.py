"""JSON from users, without what Python's would let pass: NaN, a key that is dropped, nesting without end."""

import json
import math
from collections.abc import Mapping
from typing import Any

from .errors import UsageError, require_characters
from .naming import naming

MAX_NESTING = 64


def parse_json(text: str) -> Any:
    """Raises json.JSONDecodeError for what is not JSON, and UsageError for JSON that cannot be kept whole."""
    try:
        value = json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise _too_deep() from None
    except (json.JSONDecodeError, UsageError):
        raise
    except ValueError:  # Python's limit on the digits of an integer
        raise UsageError("A number has too many digits. Give it as a string.") from None
    _require_plain(value)
    return value


def as_json(value: object, name: str) -> str:
    """Checks that a value from Python could have come from parse_json(), and holds only characters."""
    _require_plain(value)
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UsageError(naming("{} must be JSON values: {}.", name, error)) from error
    require_characters(text, name)
    return text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = {}
    for key, value in pairs:
        if key in content:
            raise UsageError(f"The key {key!r:.40} is given twice. Keep one.")
        content[key] = value
    return content


def _require_plain(value: object, depth: int = 1) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"A value reads as {value}, which is not a finite number. Give it as a string.")
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        if depth > MAX_NESTING:
            raise _too_deep()
        for each in value:
            _require_plain(each, depth + 1)


def _too_deep() -> UsageError:
    return UsageError(f"This is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")
