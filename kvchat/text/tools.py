"""Tools as users declare them, in OpenAI's form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvchat.core.errors import UsageError
from kvchat.core.naming import argument, naming
from kvchat.core.strict_json import as_json

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

NAME = r"[\w.:-]{1,128}"
MODES = ("auto", "none", "required")
_EXAMPLE = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
_FIELDS = {"description": (str, "a text"), "parameters": (dict, "a JSON schema"), "strict": (bool, "true or false")}


def check_tools(given: object) -> tuple[Tool, ...]:
    """Copies, without the nulls that a template would print."""
    if not isinstance(given, list | tuple):
        raise UsageError(naming("{tools} must be a list, such as [{}].", _EXAMPLE))
    tools = tuple(map(_checked, json.loads(as_json(given, argument("tools")))))
    seen = set()
    for name in map(name_of, tools):
        if name in seen:
            raise UsageError(naming("Two of {tools} are named {}. Rename one.", name))
        seen.add(name)
    return tools


def _checked(tool: Any) -> Tool:
    if not (isinstance(tool, dict) and tool.get("type") == "function" and isinstance(tool.get("function"), dict)):
        raise UsageError(naming("Each of {tools} must have the form {}.", _EXAMPLE))
    function = {field: value for field, value in tool["function"].items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise UsageError(naming("Each of {tools} needs a name of 1-128 letters, digits and _.:-; got {!r:.40}.", name))
    for field, (kind, expected) in _FIELDS.items():
        if not isinstance(function.get(field, kind()), kind):
            raise UsageError(naming("In {tools}, the {} of {} must be {}.", field, name, expected))
    return tool | {"function": function}


def name_of(tool: Tool) -> str:
    return str(tool["function"]["name"])


def requires_call(choice: ToolChoice | None) -> bool:
    """Whether `choice` is "required" or names a tool."""
    return choice not in (None, "auto", "none")


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    """Those that `choice` lets the model call."""
    if choice == "required" and not tools:
        raise UsageError(naming("{tool_choice} requires a call, but there are no {tools}. Give some, or drop it."))
    if choice in MODES:
        return () if choice == "none" else tools
    name: object = choice
    if isinstance(choice, Mapping) and isinstance(choice.get("function"), Mapping):
        name = choice["function"].get("name")
    named = [tool for tool in tools if name_of(tool) == name]
    if not named:
        modes = ", ".join(MODES)
        raise UsageError(naming("{tool_choice} must be {} or the name of one of {tools}; got {!r:.60}.", modes, name))
    return named
