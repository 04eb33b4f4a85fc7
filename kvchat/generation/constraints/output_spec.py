"""What a reply's options demand of its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvchat.generation.options import Options
from kvchat.text.calls import CALL_KEYS
from kvchat.text.tools import Tool, callable_tools, name_of, requires_call

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class OutputSpec:
    options: Options

    @property
    def constrains_answer(self) -> bool:
        options = self.options
        return (options.schema, options.regex, options.choice) != (None, None, None)

    @property
    def shown_tools(self) -> Sequence[Tool]:
        """Those that the prompt describes: all of them, unless none may be called."""
        if not self.tools:
            return ()
        return self.options.tools or ()

    @property
    def tools(self) -> Sequence[Tool]:
        """Those that may be called."""
        return callable_tools(self.options.tools or (), self.options.tool_choice or "auto")

    @property
    def requires_call(self) -> bool:
        return requires_call(self.options.tool_choice)

    @property
    def is_exact(self) -> bool:
        """Apart from reasoning, the reply has no free text."""
        return self.constrains_answer or self.requires_call

    @property
    def allows_several_calls(self) -> bool:
        names_a_tool = self.requires_call and self.options.tool_choice != "required"
        return self.options.parallel_tool_calls is not False and not names_a_tool

    @property
    def needs_grammar(self) -> bool:
        return self.is_exact or bool(self.tools)

    @property
    def insists(self) -> bool:
        """The options ask for more than that calls obey their tools' schemas where that does no harm."""
        if self.is_exact:
            return True
        return any(tool["function"].get("strict") or not self.allows_several_calls for tool in self.tools)

    @property
    def answer_may_look_like_call(self) -> bool:
        """Llama 3 writes a call as bare JSON, with the key `parameters`."""
        schema = self.options.schema
        if schema is None:
            return self.options.regex is not None
        required = schema.get("required")
        if isinstance(required, list) and set(map(str, required)) - CALL_KEYS:
            return False
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        named = schema.get("properties", {})
        return not (is_closed and isinstance(named, Mapping) and "parameters" not in named)

    def argument_schemas(self) -> dict[str, Mapping[str, Any]]:
        """By the tool's name."""
        schemas: dict[str, Mapping[str, Any]] = {}
        for tool in self.tools:
            function = tool["function"]
            unstated = _NO_ARGUMENTS if function.get("strict") or self.requires_call else {}
            schemas[name_of(tool)] = {**function.get("parameters", unstated), "type": "object"}
        return schemas
