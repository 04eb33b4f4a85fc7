"""What the JSON of OpenAI's two requests may hold. The library judges the values of its options."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, create_model, model_validator

from kvchat.core.errors import suggestion
from kvchat.internals import DECLARED

from .errors import ApiError

MAX_CHOICES = 128  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096

# These options have another form in the protocol, or belong to one route. Any other is a parameter of both.
_NOT_AS_THEY_ARE = ("schema", "top_logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls")
SHARED_OPTIONS = [name for name in DECLARED if name not in _NOT_AS_THEY_ARE]

_PROBLEMS = {  # by pydantic's type of error
    "missing": "is missing. Give it.",
    "too_long": "has more than {max_length} items. Send fewer.",
    "literal_error": "must be {expected}.",
    "value_error": "must be {error}.",
    "string_unicode": "has a lone surrogate, which is no character. Remove it.",
    "bool_type": "must be true or false.",
    "int_type": "must be a whole number.",
    "float_type": "must be a number.",
    "string_type": "must be a string.",
    "list_type": "must be a list.",
    "dict_type": "must be an object.",
    "model_type": "must be a JSON object.",
}


def _must_be(expected: str) -> WrapValidator:
    """One problem in the place of pydantic's, which has one for each member of a union."""

    def check(value: object, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(check)


# JSON does not tell 4.0 from 4.
Whole = Annotated[int, BeforeValidator(lambda it: int(it) if isinstance(it, float) and it.is_integer() else it)]
TopCount = Annotated[Whole, Field(ge=0, le=MAX_TOP_LOGPROBS), _must_be(f"a whole number from 0 to {MAX_TOP_LOGPROBS}")]
TextOrObject = Annotated[str | dict[str, Any], _must_be("a string or an object")]
TextOrList = Annotated[str | list[Any], _must_be("a string or a list")]
_TYPES: dict[type, Any] = {float: float, int: Whole, bool: bool, str: str}


class Open(BaseModel, strict=True, extra="allow"):
    """An object that may have other fields. Null is the same as no field."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Closed(Open):
    """Any other field is refused, unless it changes no reply."""

    path: ClassVar[str] = ""
    harmless: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, object]] = {}  # harmless with this value
    remedies: ClassVar[dict[str, str]] = {}

    def model_post_init(self, _: object) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.harmless and value != self.neutral.get(name):
                known = [field.alias or own for own, field in type(self).model_fields.items()]
                remedy = self.remedies.get(name, f"Drop it. {suggestion(name[:60], known, '')}".rstrip())
                raise refusal(self.path + name[:60], f"is not supported. {remedy}", "unsupported_parameter")


class NamedSchema(Closed):
    path = "response_format.json_schema."
    harmless = ("name", "description", "strict")  # it is enforced in any case
    content: dict[str, Any] = Field(alias="schema")  # BaseModel has a method of that name


class ResponseFormat(Closed):
    path = "response_format."
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Open):
    include_usage: bool = False


class Message(Open):
    """Clients send back a reply as they got it, with fields of their own, which the library judges."""

    role: str
    content: TextOrList | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


_fields: dict[str, Any] = {name: (_TYPES.get(DECLARED[name].values.kind, Any), None) for name in SHARED_OPTIONS}
_WithOptions: Any = create_model("_WithOptions", __base__=Closed, **_fields)


class Body(_WithOptions):  # type: ignore[misc]
    harmless = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prediction", "prompt_cache_key", "prompt_cache_retention"),  # they ask only for speed
    )
    neutral: ClassVar[dict[str, object]] = {
        "best_of": 1,
        "min_tokens": 0,
        "suffix": "",
        "modalities": ["text"],
        "functions": [],
    }
    remedies: ClassVar[dict[str, str]] = {
        "schema": "Give it in response_format, under json_schema.",
        "min_tokens": "Drop it. With ignore_eos, a reply goes on to its limit.",
    }
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES), _must_be(f"a whole number from 1 to {MAX_CHOICES}")] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def read(cls, given: object) -> Self:
        try:
            body: Self = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join("[]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            problem = _PROBLEMS.get(first["type"], "is not valid. Correct it.").format_map(first.get("ctx", {}))
            raise refusal(path.removeprefix("."), problem) from None
        return body


class ChatBody(Body):
    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    continue_final_message: bool = False
    max_completion_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Any] | None = None
    tool_choice: TextOrObject | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TextBody(Body):
    prompt: TextOrList
    echo: bool = False
    logprobs: TopCount | None = None


def refusal(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param or 'The body'} {problem}", param or None, code)
