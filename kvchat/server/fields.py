"""A request's JSON object, read field by field. A field that nothing reads is refused."""

from collections.abc import Mapping
from typing import Any

from kvchat.core.errors import suggestion

from .errors import ApiError

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_REMEDIES = {
    "chat_template_kwargs": "Drop it, and start the server with --template-var.",
    "min_tokens": "Drop it. With ignore_eos, a reply goes on to its limit.",
}


class Fields:
    def __init__(self, content: object, name: str = "") -> None:
        if not isinstance(content, dict):
            raise ApiError(400, f"{name or 'The body'} must be a JSON object.", name or None)
        self._unread = {field: value for field, value in content.items() if value is not None}
        self._known: list[str] = []
        self._prefix = f"{name}." if name else ""

    def take(self, field: str, *kinds: type, required: bool = False) -> Any:
        """None if it is absent or null."""
        self._known.append(field)
        value = self._unread.pop(field, None)
        is_right = type(value) in kinds or (type(value) is int and float in kinds)
        if not is_right and (required or value is not None):
            raise self.error(field, f"must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}.")
        return value

    def take_count(self, field: str, least: int, most: int) -> int | None:
        value: int | None = self.take(field, int)
        if value is not None and not least <= value <= most:
            raise self.error(field, f"must be from {least} to {most}.")
        return value

    def error(self, field: str, problem: str, code: str | None = None) -> ApiError:
        name = self._prefix + field[:60]
        return ApiError(400, f"{name} {problem}", name, code)

    def rest(self) -> dict[str, Any]:
        return dict(self._unread)

    def refuse_rest(self, harmless: tuple[str, ...] = (), neutral: Mapping[str, Any] = {}) -> None:
        """`harmless` fields change no reply, and `neutral` ones do not at the given value."""
        for field, value in self._unread.items():
            if field not in harmless and value != neutral.get(field):
                remedy = _REMEDIES.get(field) or f"Drop it. {suggestion(field[:60], self._known, '')}".rstrip()
                raise self.error(field, f"is not supported. {remedy}", "unsupported_parameter")
