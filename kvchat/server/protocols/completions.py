"""What OpenAI's chat completions and text completions share: a body with `n`, and an answer of choices."""

import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvchat import Delta

from ..api_request import schema_for
from ..bodies import Body, Closed, Open, Whole, must_be
from ..job import Job, Summary
from ..wire import Json
from .exchange import Events, Exchange, new_id

MAX_CHOICES = 128  # prompts times n
MAX_TOP_LOGPROBS = 20
VERY_UNLIKELY = -9999.0  # the protocol's minus infinity

TopCount = Annotated[Whole, Field(ge=0, le=MAX_TOP_LOGPROBS), must_be(f"a whole number from 0 to {MAX_TOP_LOGPROBS}")]


class NamedSchema(Closed):
    path = "response_format.json_schema."
    harmless = ("name", "description", "strict")  # it is enforced in any case
    content: dict[str, Any] = Field(alias="schema")  # BaseModel has a method of that name


class ResponseFormat(Closed):
    path = "response_format."
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def wanted_schema(self) -> Json | None:
        schema = self.json_schema.content if self.json_schema else None
        return schema_for(self.type, schema, "response_format.json_schema")


class StreamOptions(Open):
    include_usage: bool = False


class ChoicesBody(Body):
    remedies = Body.remedies | {"schema": "Give it in response_format, under json_schema."}
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES), must_be(f"a whole number from 1 to {MAX_CHOICES}")] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()


class ChoicesExchange(Exchange):
    renamed: ClassVar = {"schema": "response_format"}
    trailer = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    body: ChoicesBody

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> Json | None:
        """None if there is nothing to tell."""

    def opening(self, job: Job) -> Events:
        self.job = job
        kind = self.chunk_object if self.streams else self.whole_object
        self.head = {"id": new_id(self.id_prefix), "object": kind, "created": int(time.time()), "model": self.model}
        self._choices: dict[int, Json] = {}
        yield from ()

    def write(self, choice: int, delta: Delta) -> Events:
        if written := self.choice(choice, delta):
            self._choices[choice] = {"index": choice, **written}
            yield self.head | {"choices": [self._choices[choice]]}

    def closing(self, summary: Summary) -> Events:
        self._usage = {
            "prompt_tokens": summary.prompt_tokens,
            "completion_tokens": summary.written_tokens,
            "total_tokens": summary.prompt_tokens + summary.written_tokens,
            "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
        }
        if self.body.stream_options.include_usage:
            yield self.head | {"choices": [], "usage": self._usage}

    def whole(self) -> Json:
        return self.head | {"choices": [self._choices[index] for index in sorted(self._choices)], "usage": self._usage}


def token_name(data: bytes) -> str:
    """A part of a character is named as OpenAI names it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
