"""What a request in OpenAI's Responses protocol holds, as messages and tools for a chat template."""

import json
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from ..api_request import schema_for
from ..bodies import OR_TEXT, Closed, Open, Several, TemplatedBody, TextOrList, TextOrObject, TextPart, Whole, by_type
from ..errors import ApiError, refusal
from ..notices import tell
from ..store import Store
from ..wire import MAX_BODY_BYTES, Json
from .blocks import History, function_tool, hosted_is_forced, leave_out_hosted, result_of, text_of

_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_LOGPROBS = "message.output_text.logprobs"

Text = Annotated[
    Several[Annotated[TextPart, by_type(input_text=TextPart, output_text=TextPart, text=TextPart)]], OR_TEXT
]


class Message(Open):
    role: Literal["user", "assistant", "system", "developer"]
    content: Text


class Reasoning(Open):
    content: Several[TextPart] = []
    summary: Several[TextPart] = []


class Call(Open):
    call_id: str
    name: str
    namespace: str = ""
    status: str = ""


class FunctionCall(Call):
    arguments: str


class CustomCall(Call):
    input: str

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class Result(Open):
    call_id: str | None = None
    output: Text


class Conversation(Open):
    input: Several[
        Annotated[
            Any,
            by_type(
                Message,
                message=Message,
                reasoning=Reasoning,
                function_call=FunctionCall,
                function_call_output=Result,
                custom_tool_call=CustomCall,
                custom_tool_call_output=Result,
            ),
        ]
    ]


class Grammar(Open):
    syntax: str = ""
    definition: str = ""


class Tool(Open):
    type: str
    name: str = Field("", max_length=128)  # a namespace's is copied into each of its tools'
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: Grammar = Grammar()  # a custom tool's
    tools: Several["Tool"] = []  # a namespace's

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")


class AllowedTools(Open):
    mode: Literal["auto", "required"]
    tools: Several[dict[str, Any]]


class Format(Open):
    type: Literal["text", "json_object", "json_schema"]
    content: dict[str, Any] | None = Field(None, alias="schema")


class TextConfig(Closed):
    path = "text."
    harmless = ("verbosity",)  # only OpenAI's own models know it
    keeps_growing = True
    format: Format = Format(type="text", schema=None)

    def wanted_schema(self) -> Json | None:
        return schema_for(self.format.type, self.format.content, "text.format.schema")


class ReasoningConfig(Closed):
    path = "reasoning."
    harmless = ("summary", "generate_summary")  # all of the reasoning is sent
    keeps_growing = True
    effort: str | None = None


class CacheOptions(Open):
    prewarm: bool = False


class ResponsesBody(TemplatedBody):
    harmless = (*TemplatedBody.harmless, "client_metadata", "stream_options", "max_tool_calls")
    neutral = TemplatedBody.neutral | {"background": False, "context_management": []}
    remedies: ClassVar = TemplatedBody.remedies | {
        **dict.fromkeys(("schema", "response_format"), "Give it as text.format."),
        **dict.fromkeys(("prompt", "moderation"), "Drop it."),
        "conversation": "Use previous_response_id.",
        "messages": "Give them as input.",
        "top_logprobs": "Use /v1/chat/completions.",
    }
    keeps_growing = True
    input: TextOrList = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Whole | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    tools: Several[Tool] = []
    tool_choice: TextOrObject = "auto"
    parallel_tool_calls: bool = True
    include: list[Any] = []
    prompt_cache_options: CacheOptions = CacheOptions()

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        if _LOGPROBS in self.include:
            raise refusal("include", f"has {_LOGPROBS}, which is not supported. Use /v1/chat/completions.")


def items_of(body: ResponsesBody, store: Store) -> list[Json]:
    """The whole conversation, with what the request only refers to."""
    room = MAX_BODY_BYTES

    def stored(name: object, param: str, code: str | None = None) -> list[Json]:
        nonlocal room
        if (data := store.get(str(name))) is None:
            problem = f"names {name!r:.60}, which is not found: it was not stored, or is no longer in memory."
            raise refusal(param, f"{problem} Send the items themselves, with store set to false.", code)
        if (room := room - len(data)) < 0:
            raise ApiError(413, f"The stored items are over the limit of {MAX_BODY_BYTES >> 20} MiB. Refer to fewer.")
        return list(json.loads(data))

    items = []
    if body.previous_response_id:
        items += stored(body.previous_response_id, "previous_response_id", "previous_response_not_found")
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
        is_reference = isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})
        items += stored(item.get("id"), "input[].id") if is_reference else [item]
    return items


def messages_of(instructions: str | None, items: list[Json]) -> list[Json]:
    history = History()
    if instructions:
        history.begin("system", instructions)
    conversation = Conversation.read({"input": items}).input
    for before, item in zip([None, *conversation], conversation):
        if isinstance(item, Message) and item.role == "assistant" and not isinstance(before, Message):
            history.add_text("assistant", text_of(item.content))
        elif isinstance(item, Message):
            history.begin("system" if item.role == "developer" else item.role, text_of(item.content))
        elif isinstance(item, Reasoning):
            history.add_reasoning(text_of(item.content or item.summary))
        elif isinstance(item, Result):
            history.begin("tool", result_of(item.output), tool_call_id=item.call_id)
        elif item.status != "incomplete":  # what there is of such a call is in the reply's text
            history.add_call(item.call_id, _full_name(item.namespace, item.name), item.arguments)
    return history.messages


class Offered(NamedTuple):
    namespace: str
    tool: Tool
    function: Json  # as the model is shown it


def tools_of(tools: list[Tool], namespace: str = "", introduction: str | None = None) -> list[Offered]:
    """A namespace's description introduces its first tool."""
    offered: list[Offered] = []
    for tool in tools:
        name = _full_name(namespace, tool.name)
        descriptions = [None if offered else introduction, tool.description]
        if tool.type == "namespace":
            if namespace or not name:
                raise refusal("tools", "has a namespace inside another, or without a name. Correct it.")
            offered += tools_of(tool.tools, name, tool.description)
        elif tool.type == "function":
            offered.append(Offered(namespace, tool, function_tool(name, descriptions, tool.parameters, tool.strict)))
        elif tool.type == "custom":
            if tool.format.definition:
                tell("A custom tool's grammar is shown to the model, and not enforced.")
                descriptions.append(
                    f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
                )
            offered.append(Offered(namespace, tool, function_tool(name, descriptions, _FREE_TEXT, strict=False)))
        else:
            leave_out_hosted(tool.type)
    return offered


def chosen(body: ResponsesBody, functions: list[Json]) -> tuple[object, list[Json]]:
    """The engine's tool_choice, and the tools that it is among."""
    choice: object = body.tool_choice
    types = [tool.type for tool in body.tools]
    if isinstance(choice, dict):
        if choice.get("type") in ("function", "custom"):
            return {"function": {"name": _name_in(choice)}}, functions
        if choice.get("type") != "allowed_tools":
            raise hosted_is_forced(choice.get("type"))
        allowed = AllowedTools.read(choice)
        names = set(map(_name_in, allowed.tools))
        functions = [each for each in functions if each["function"]["name"] in names]
        types = [str(each.get("type")) for each in allowed.tools if each.get("type") not in ("function", "custom")]
        choice = allowed.mode
    if choice == "required" and types and not functions:
        raise hosted_is_forced(types[0])
    return choice, functions


def _name_in(choice: Json) -> str:
    return _full_name(str(choice.get("namespace") or ""), str(choice.get("name")))


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
