"""From a reply's deltas to OpenAI's choices. A choice that is not streamed is one delta with all of the reply."""

import codecs
import json
import secrets
import string
from dataclasses import replace

from kvchat import Delta, Engine, ToolCall, TopLogprob

from .api_request import ApiRequest
from .wire import Json

_VERY_UNLIKELY = -9999.0  # the protocol's minus infinity


class ChatChoice:
    def __init__(self, engine: Engine, asked: ApiRequest, index: int) -> None:
        self._engine = engine
        self._streams = asked.streams
        self._index = index

    def opening(self) -> Json | None:
        """A stream's first chunk. It has no log-probabilities, because OpenAI's package would count them twice."""
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def write(self, delta: Delta) -> Json | None:
        """None if there is nothing to tell."""
        message: Json = {}
        if not self._streams:
            message = {"role": "assistant", "content": None if delta.tool_calls else ""}
        if delta.answer:
            message["content"] = delta.answer
        if delta.reasoning:  # clients know it by either name
            message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if delta.tool_calls:
            message["tool_calls"] = [self._call(place, call) for place, call in enumerate(delta.tool_calls)]
        if not (message or delta.top_logprobs or delta.finish_reason):
            return None
        has_called = delta.tool_calls and delta.finish_reason == "stop"
        return {
            "index": self._index,
            "delta" if self._streams else "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": "tool_calls" if has_called else delta.finish_reason,
        }

    def _call(self, place: int, call: ToolCall) -> Json:
        # Mistral's templates take only ids of nine letters and digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function} | ({"index": place} if self._streams else {})

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.top_logprobs is None:
            return None
        content = []
        for token, logprob, likeliest in zip(delta.token_ids, delta.logprobs, delta.top_logprobs):
            _, is_control = self._engine.spell(token)
            if not is_control:
                top = [self._entry(each.id, each.logprob) for each in likeliest]
                content.append(self._entry(token, logprob) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data, _ = self._engine.spell(token)
        return {"token": _name(data), "logprob": max(logprob, _VERY_UNLIKELY), "bytes": list(data)}


class TextChoice:
    def __init__(self, engine: Engine, asked: ApiRequest, index: int, prompt: str | list[int], ids: list[int]) -> None:
        self._engine = engine
        self._asked = asked
        self._index = index
        self._prompt = prompt
        self._prompt_ids = ids
        self._has_begun = False
        self._offset = 0  # of the next token in the choice's text
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> Json | None:
        return None

    def write(self, delta: Delta) -> Json | None:
        if self._asked.only_echoes:
            delta = replace(delta, text="", token_ids=[], finish_reason="length")
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        echo = ""
        if self._asked.echoes and not self._has_begun:
            echo = self._prompt if isinstance(self._prompt, str) else self._engine.decode(self._prompt)
            for row in zip(self._prompt_ids, delta.prompt_logprobs or (), delta.prompt_top_logprobs or ()):
                self._add(columns, *row, echo=echo)
            self._offset = len(echo)
        self._has_begun = True
        for row in zip(delta.token_ids, delta.logprobs, delta.top_logprobs or ()):
            self._add(columns, *row)
        return {
            "index": self._index,
            "text": echo + delta.text,
            "logprobs": None if delta.top_logprobs is None else columns,
            "finish_reason": delta.finish_reason,
        }

    def _add(
        self,
        columns: Json,
        token: int,
        logprob: float | None,
        likeliest: list[TopLogprob] | None,
        echo: str | None = None,
    ) -> None:
        data, is_control = self._engine.spell(token)
        top: dict[str, float] | None = None
        if logprob is not None:
            top = {}
            for each in likeliest or ():  # two tokens may be spelled alike, and then the likelier counts
                top.setdefault(_name(self._engine.spell(each.id)[0]), max(each.logprob, _VERY_UNLIKELY))
            top.setdefault(_name(data), logprob)
        columns["tokens"].append(_name(data))
        columns["token_logprobs"].append(logprob)
        columns["top_logprobs"].append(top)
        columns["text_offset"].append(self._offset)
        piece = self._utf8.decode(data)
        if echo is None:
            self._offset += 0 if is_control else len(piece)
        else:  # a tokenizer may have added the token, or a space before it
            spellings = (piece, piece.removeprefix(" "), "")
            self._offset += next(len(each) for each in spellings if echo.startswith(each, self._offset))


def _name(data: bytes) -> str:
    """A part of a character is named as OpenAI names it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
