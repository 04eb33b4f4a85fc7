"""What Responses and Messages share: a conversation and a reply are rows of reasoning, texts and calls."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvchat import CallDelta, Delta

from ..bodies import TextPart
from ..errors import ApiError, refusal
from ..job import Job, Summary
from ..notices import tell
from ..wire import Json
from .exchange import Events, Exchange

Kind = Literal["reasoning", "text", "call"]


class History:
    """Makes messages for a chat template. Neighbouring reasoning, texts and calls become one reply."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def begin(self, role: str, content: str | list[Json] = "", **fields: object) -> None:
        self.messages.append({"role": role, "content": content, **fields})

    def add_text(self, role: str, text: str) -> None:
        self._last(role)["content"] += text

    def add_reasoning(self, text: str) -> None:
        reply = self._last("assistant")
        reply["reasoning_content"] = "\n\n".join(filter(None, [reply.get("reasoning_content"), text])) or None

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._last("assistant").setdefault("tool_calls", []).append(call)

    def _last(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.begin(role)
        return self.messages[-1]


def text_of(parts: Iterable[TextPart]) -> str:
    return "".join(part.text for part in parts)


def result_of(parts: Iterable[TextPart]) -> list[Json] | str:
    return [{"type": "text", "text": part.text} for part in parts] or ""


def function_tool(name: str, descriptions: Iterable[str | None], parameters: Json | None, strict: bool) -> Json:
    description = "\n\n".join(filter(None, descriptions)) or None
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def leave_out_hosted(kind: str) -> None:
    """Such a tool is run by the protocol's own provider, or known only to its models."""
    tell(f"The hosted tool {kind!r:.60} is not supported, and is left out.")


def hosted_is_forced(kind: object) -> ApiError:
    return refusal("tool_choice", f"forces {kind!r:.60}, a hosted tool, which is not supported. Drop it.")


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # a call's
    pieces: list[str] = field(default_factory=list)
    is_finished: bool = True  # False for a call that may yet be cut short, or was

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockExchange(Exchange):
    """One block is open at a time."""

    @abstractmethod
    def begin_reply(self, prompt_tokens: int) -> Events: ...

    @abstractmethod
    def begin_block(self, block: Block) -> Events: ...

    @abstractmethod
    def extend_block(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def end_block(self, block: Block) -> Events: ...

    @abstractmethod
    def end_reply(self, summary: Summary) -> Events: ...

    def opening(self, job: Job) -> Events:
        self.blocks: list[Block] = []
        self._begun_calls = 0
        return self.begin_reply(len(job.prompt_ids[0]))

    def write(self, choice: int, delta: Delta) -> Events:
        new_calls = [call for call in delta.call_deltas if call.index >= self._begun_calls]
        for call in delta.call_deltas[: len(delta.call_deltas) - len(new_calls)]:
            yield from self._extend_call(call)
        yield from self._write_text("reasoning", delta.reasoning)
        yield from self._write_text("text", delta.answer)
        for call in new_calls:
            self._begun_calls += 1
            yield from self._begin("call", call.name)
            yield from self._extend_call(call)

    def closing(self, summary: Summary) -> Events:
        if self.blocks:
            yield from self.end_block(self.blocks[-1])
        yield from self.end_reply(summary)

    def _write_text(self, kind: Kind, text: str) -> Events:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._begin(kind)
            yield from self._extend(text)

    def _extend_call(self, call: CallDelta) -> Events:
        self.blocks[-1].is_finished = call.is_last
        return self._extend(call.arguments)

    def _begin(self, kind: Kind, name: str = "") -> Events:
        if self.blocks:
            yield from self.end_block(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.begin_block(self.blocks[-1])

    def _extend(self, piece: str) -> Events:
        self.blocks[-1].pieces.append(piece)
        return self.extend_block(self.blocks[-1], piece)
