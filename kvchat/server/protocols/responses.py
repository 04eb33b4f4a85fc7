"""OpenAI's Responses protocol."""

import time
from itertools import count
from typing import ClassVar

from pydantic_core import from_json

from ..api_request import ApiRequest, chat_prompt, options_of, token_limit
from ..errors import ApiError
from ..job import Summary
from ..wire import Json
from .blocks import Block, BlockExchange
from .exchange import Events, new_call_id, new_id
from .responses_body import ResponsesBody, chosen, items_of, messages_of, tools_of

# For each type of item: how its id begins, the name of its events, and the field that has its text when it is done.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponsesExchange(BlockExchange):
    renamed: ClassVar = {"schema": "text.format", "max_tokens": "max_output_tokens"}

    def read(self, given: object) -> ApiRequest:
        body = self._body = ResponsesBody.read(given)
        self._input = items_of(body, self.store)
        prompt = chat_prompt(body, messages_of(body.instructions, self._input), reasoning_effort=body.reasoning.effort)
        offered = tools_of(body.tools)
        self._tools = {each.function["function"]["name"]: each for each in offered}
        choice, functions = chosen(body, [each.function for each in offered])
        limit = 0 if body.prompt_cache_options.prewarm else token_limit(body, "max_output_tokens")
        options = options_of(
            body,
            max_tokens=limit,
            schema=body.text.wanted_schema(),
            tools=functions,
            tool_choice=choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        return ApiRequest([prompt], options, body.stream, only_reads=limit == 0, truncates=body.truncation == "auto")

    def begin_reply(self, prompt_tokens: int) -> Events:
        body = self._body
        self._numbers = count()
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools if not tool.is_hosted],
            **body.model_dump(include={"tool_choice", "parallel_tool_calls", "previous_response_id", "instructions"}),
        }
        yield self._state("created")
        yield self._state("in_progress")

    def begin_block(self, block: Block) -> Events:
        item = self._new_item(block)
        self._output.append({"id": new_id(_ITEMS[item["type"]][0]), "status": "in_progress", **item})
        self._input_given = ""
        yield self._about_item("added", block)
        if block.kind == "text":
            yield self._about_text("content_part.added", block, part=_text_part(""))

    def _new_item(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        namespace, tool, _ = self._tools[block.name]
        kind = "custom_tool_call" if tool.type == "custom" else "function_call"
        item = {"type": kind, "call_id": new_call_id(), "name": tool.name, _ITEMS[kind][2]: ""}
        return item | ({"namespace": namespace} if namespace else {})

    def extend_block(self, block: Block, piece: str) -> Events:
        kind = self._output[-1]["type"]
        if kind == "custom_tool_call":
            piece = _free_text(block)[len(self._input_given) :]
            self._input_given += piece
        if piece:
            yield self._about_text(f"{_ITEMS[kind][1]}.delta", block, delta=piece)

    def end_block(self, block: Block) -> Events:
        item = self._output[-1]
        _, events, field = _ITEMS[item["type"]]
        text = self._input_given if item["type"] == "custom_tool_call" else block.text
        if block.kind == "call":
            item[field] = text
        else:
            item["content"] = [_text_part(text) if block.kind == "text" else {"type": "reasoning_text", "text": text}]
        item["status"] = "completed" if block.is_finished else "incomplete"
        if not block.is_finished:  # Codex runs any call that is done
            return
        yield self._about_text(f"{events}.done", block, **{field: text})
        if block.kind == "text":
            yield self._about_text("content_part.done", block, part=item["content"][0])
        yield self._about_item("done", block)

    def end_reply(self, summary: Summary) -> Events:
        self._response |= {
            "status": "incomplete" if summary.is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if summary.is_cut_short else None,
            "output": self._output,
            "usage": {
                "input_tokens": summary.prompt_tokens,
                "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": summary.written_tokens,
                "output_tokens_details": {"reasoning_tokens": summary.first.reasoning_tokens},
                "total_tokens": summary.prompt_tokens + summary.written_tokens,
            },
        }
        if self._body.store:
            for item in self._output:
                self.store.put(item["id"], [item])
            self.store.put(self._response["id"], self._input + self._output)
        yield self._state(self._response["status"])

    def whole(self) -> Json:
        return self._response

    def frame(self, content: Json) -> bytes:
        return super().frame(content | {"sequence_number": next(self._numbers)})

    def ping(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self.frame(self._state("in_progress"))

    def failure(self, error: ApiError) -> Json:
        """Codex asks again after a server_error, and not after an invalid_prompt."""
        code = error.code if error.code == "context_length_exceeded" else "invalid_prompt"
        problem = {"code": "server_error" if error.status >= 500 else code, "message": str(error)}
        self._response |= {"status": "failed", "error": problem}
        return self._state("failed")

    def _state(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response}

    def _about_item(self, name: str, block: Block) -> Json:
        return {"type": f"response.output_item.{name}", "output_index": block.index, "item": self._output[-1]}

    def _about_text(self, name: str, block: Block, **fields: object) -> Json:
        content: Json = {"type": f"response.{name}", "item_id": self._output[-1]["id"], "output_index": block.index}
        if block.kind != "call":
            content["content_index"] = 0
        if name.startswith("output_text"):
            content["logprobs"] = []
        return content | fields


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _free_text(call: Block) -> str:
    """A custom tool's input so far. The model writes it as a function's one argument."""
    return str(from_json(call.text, allow_partial="trailing-strings").get("input", ""))
