"""What a request asks of the engine, whichever protocol it came in."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvchat import Options

from .bodies import SHARED_OPTIONS, Body, TemplatedBody
from .errors import refusal
from .wire import Json

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
NO_LIMIT = sys.maxsize
PROTOCOL_SAMPLING = {"temperature": 1, "min_p": 0}  # where kvchat's own defaults differ


@dataclass(frozen=True)
class ApiRequest:
    prompts: Sequence[Any]  # as the engine takes them, or a Gap
    options: Options
    streams: bool  # it wants deltas as they come, and not one for each whole reply
    samples: int = 1
    echoes: bool = False
    only_reads: bool = False  # it wants no token. The engine writes one, which is dropped.
    truncates: bool = False  # the oldest turns may be left out of a prompt that is too long

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.samples


def chat_prompt(body: TemplatedBody, messages: list[Json], continues: bool = False, **variables: object) -> Json:
    """`variables` are those for the template that the protocol's own parameters set."""
    given = variables | ({} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort})
    given = {name: value for name, value in given.items() if value is not None} | (body.chat_template_kwargs or {})
    return {"messages": messages, "continue_final_message": continues, "template_variables": given}


def token_limit(body: Body, *names: str, least: int = 1) -> int | None:
    """The first that the body has of these parameters and max_tokens."""
    limits = {name: limit for name in (*names, "max_tokens") if (limit := getattr(body, name)) is not None}
    for name, limit in limits.items():
        if limit < least and limit != -1:
            raise refusal(name, f"must be at least {least}, or -1 for no limit.")
    return next((NO_LIMIT if limit == -1 else limit for limit in limits.values()), None)


def schema_for(format_type: str, schema: Json | None, param: str) -> Json | None:
    """What one of OpenAI's three formats demands. `param` is where the schema lies."""
    if (format_type == "json_schema") != (schema is not None):
        raise refusal(param, "goes with the type json_schema. Give both, or neither.")
    return {"type": "object"} if format_type == "json_object" else schema


def options_of(body: Body, **own: Any) -> Options:
    """`own` are those that the protocol has in a form of its own."""
    given = {name: getattr(body, name) for name in SHARED_OPTIONS if name in body.model_fields_set}
    given |= {name: value for name, value in own.items() if value is not None}
    # The protocols, or other servers, allow these values.
    if given.get("seed", 0) < 0:
        given["seed"] %= 1 << 64
    if given.get("top_p") == 0:
        given |= {"top_p": 1, "top_k": 1}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("max_tokens") == 0:
        given["max_tokens"] = 1
    given["tools"] = list(map(_without_default, given.get("tools", ()))) or None
    options = Options(**given)
    stops = options.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise refusal("stop", f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters.")
    return options


def _without_default(tool: Any) -> Any:
    """Templates print "strict": false, which one protocol demands and others omit."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if isinstance(function, dict) and function.get("strict") is False:
        return tool | {"function": function | {"strict": None}}
    return tool
