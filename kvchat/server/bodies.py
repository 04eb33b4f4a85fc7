"""What the JSON of every protocol's requests is checked with. The library judges the values of its options."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from kvchat.core.errors import suggestion
from kvchat.internals import DECLARED

from .errors import refusal
from .notices import tell

Item = TypeVar("Item")

MAX_MESSAGES = 4096
_MAX_UNKNOWN_FIELDS = 64  # each is checked for a misspelling, which is slow

# Each protocol has its own form for these options. Any other is a parameter of all.
_NOT_AS_THEY_ARE = ("schema", "top_logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls")
SHARED_OPTIONS = [name for name in DECLARED if name not in _NOT_AS_THEY_ARE]

_PROBLEMS = {  # by pydantic's type of error
    "missing": "is missing. Give it.",
    "too_long": "has more than {max_length} items. Send fewer.",
    "string_too_long": "has more than {max_length} characters. Shorten it.",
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
    "unsupported_type": "has the type {given}, which is not supported. Use {expected}.",
}


def must_be(expected: str) -> WrapValidator:
    """One problem in the place of pydantic's, which has one for each member of a union."""

    def check(value: object, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(check)


def by_type(untyped: type[BaseModel] | None = None, /, **models: type[BaseModel]) -> PlainValidator:
    """An object whose `type` picks its model. Unlike pydantic's unions, this keeps the type out of an error's path."""

    def check(value: object) -> BaseModel:
        if not isinstance(value, dict):
            raise ValueError("a JSON object")
        given = value.get("type")
        model = untyped if given is None else models.get(str(given))
        if model is None:
            names = {"given": f"{given!a:.60}", "expected": " or ".join(models)}
            raise PydanticCustomError("unsupported_type", "", names)
        return model.model_validate(value)

    return PlainValidator(check)


def _as_parts(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("a string or a list")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


OR_TEXT = BeforeValidator(_as_parts)  # for a list of parts, for which a string may stand
# JSON does not tell 4.0 from 4.
Whole = Annotated[int, BeforeValidator(lambda it: int(it) if isinstance(it, float) and it.is_integer() else it)]
TextOrObject = Annotated[str | dict[str, Any], must_be("a string or an object")]
TextOrList = Annotated[str | list[Any], must_be("a string or a list")]
Several = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
_TYPES: dict[type, Any] = {float: float, int: Whole, bool: bool, str: str}


class Open(BaseModel, strict=True, extra="allow", defer_build=True):
    """An object that may have other fields. Null is the same as no field."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join("[]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            problem = _PROBLEMS.get(first["type"], "is not valid. Correct it.").format_map(first.get("ctx", {}))
            raise refusal(path.removeprefix("."), problem) from None


class Closed(Open):
    """Any other field is refused, unless it changes no reply."""

    path: ClassVar[str] = ""
    harmless: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, object]] = {}  # harmless with this value
    remedies: ClassVar[dict[str, str]] = {}  # for those that are known, and refused
    # Its clients add fields with each release, and their users cannot drop them. So an unknown one gets only a notice.
    keeps_growing: ClassVar[bool] = False

    def model_post_init(self, _: object) -> None:
        others = self.model_extra or {}
        for name, value in others.items():
            if name in self.harmless or value == self.neutral.get(name):
                continue
            known = [field.alias or own for own, field in type(self).model_fields.items()]
            hint = suggestion(name[:60], known, "")
            is_unknown = not (hint or name in self.neutral or name in self.remedies)
            if not (is_unknown and self.keeps_growing and len(others) <= _MAX_UNKNOWN_FIELDS):
                remedy = self.remedies.get(name, f"Drop it. {hint}".rstrip())
                raise refusal(self.path + name[:60], f"is not supported. {remedy}", "unsupported_parameter")
            tell(f"The parameter {self.path + name!r:.60} is unknown, and is ignored.")


class TextPart(Open):
    text: str


_fields: dict[str, Any] = {name: (_TYPES.get(DECLARED[name].values.kind, Any), None) for name in SHARED_OPTIONS}
_WithOptions: Any = create_model("_WithOptions", __base__=Closed, **_fields)


class Body(_WithOptions):  # type: ignore[misc]
    """A request for a reply."""

    harmless: ClassVar[tuple[str, ...]] = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),  # they ask for speed
    )
    neutral: ClassVar[dict[str, object]] = {
        "n": 1,
        "best_of": 1,
        "min_tokens": 0,
        "suffix": "",
        "modalities": ["text"],
        "functions": [],
        "logprobs": False,
        "top_logprobs": 0,
    }
    remedies: ClassVar[dict[str, str]] = {"min_tokens": "Drop it. With ignore_eos, a reply goes on to its limit."}
    stream: bool = False


class TemplatedBody(Body):
    """One whose prompt goes through the chat template."""

    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
