"""What a protocol must say of a request. The defaults are OpenAI's."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, TypeAlias

from kvchat import Delta, Engine

from ..api_request import ApiRequest
from ..errors import ApiError
from ..job import Job, Summary
from ..store import Store
from ..wire import Json, event

Events: TypeAlias = Iterator[Json]  # each is framed before the next is made, so it may hold what changes later
Question: TypeAlias = Callable[[Engine], Json]  # a request that runs no model


class Exchange(ABC):
    """One request and its answer, on the event loop. An answer that is not streamed has one delta for each choice."""

    renamed: ClassVar[dict[str, str]] = {}  # the parameters for those options that have another name here
    trailer: ClassVar[bytes] = b""  # after a stream's last event

    asked: ApiRequest

    def __init__(self, given: object, model: str, store: Store) -> None:
        self.model = model
        self.store = store
        self.asked = self.read(given)
        self.streams = self.asked.streams

    @abstractmethod
    def read(self, given: object) -> ApiRequest: ...

    @abstractmethod
    def opening(self, job: Job) -> Events: ...

    @abstractmethod
    def write(self, choice: int, delta: Delta) -> Events: ...

    @abstractmethod
    def closing(self, summary: Summary) -> Events: ...

    @abstractmethod
    def whole(self) -> Json:
        """After the closing."""

    def frame(self, content: Json) -> bytes:
        return event(content)

    def ping(self) -> bytes:
        return b": waiting\n\n"

    def failure(self, error: ApiError) -> Json:
        """The last event of a stream that fails."""
        return self.error_body(error)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        # Some clients know an overflow by its code, and others by these words.
        words = f"This model's maximum context length is {error.overflow.context} tokens. " if error.overflow else ""
        return {"error": {"message": f"{words}{error}", "type": error.type, "param": error.param, "code": error.code}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
