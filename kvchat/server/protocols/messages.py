"""Anthropic's Messages protocol."""

import json
from typing import ClassVar

from ..api_request import ApiRequest
from ..errors import ApiError
from ..fitting import encoded
from ..job import Summary
from ..wire import Json
from .blocks import Block, BlockExchange
from .exchange import Events, Question, new_id
from .messages_body import request_of

_ERROR_TYPES = {404: "not_found_error", 500: "api_error", 503: "api_error"}
# For each kind of block: its type, that of its deltas, and their field.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}


def count_question(given: object) -> Question:
    asked = request_of(given)
    return lambda engine: {"input_tokens": len(encoded(engine, asked.prompts[0], asked.options))}


class MessagesExchange(BlockExchange):
    renamed: ClassVar = {
        "schema": "output_config.format",
        "stop": "stop_sequences",
        "reasoning_budget": "thinking.budget_tokens",
    }

    def read(self, given: object) -> ApiRequest:
        return request_of(given)

    def begin_reply(self, prompt_tokens: int) -> Events:
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self._message}

    def begin_block(self, block: Block) -> Events:
        empty: dict[str, Json] = {
            "reasoning": {"thinking": "", "signature": ""},
            "text": {"text": ""},
            "call": {"id": new_id("toolu_"), "name": block.name, "input": {}},
        }
        content = {"type": _BLOCKS[block.kind][0], **empty[block.kind]}
        self._message["content"].append(content)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extend_block(self, block: Block, piece: str) -> Events:
        _, kind, field = _BLOCKS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}

    def end_block(self, block: Block) -> Events:
        yield {"type": "content_block_stop", "index": block.index}

    def end_reply(self, summary: Summary) -> Events:
        reason = self._stop_reason(summary)
        ending = {
            "stop_reason": reason,
            "stop_sequence": summary.stop_string if reason == "stop_sequence" else None,
        }
        usage = {
            "input_tokens": summary.prompt_tokens - summary.cached_tokens,
            "cache_read_input_tokens": summary.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": summary.written_tokens,
        }
        self._message |= ending | {"usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, summary: Summary) -> str:
        if summary.is_cut_short:
            is_at_own_limit = self.asked.options.max_tokens in (None, len(summary.first.token_ids))
            return "max_tokens" if is_at_own_limit else "model_context_window_exceeded"
        if not all(block.is_finished for block in self.blocks):
            return "schema_enforcement_failed"  # which tells a client to run none of the calls
        if summary.first.tool_calls:
            return "tool_use"
        return "stop_sequence" if summary.stop_string else "end_turn"

    def whole(self) -> Json:
        for block, content in zip(self.blocks, self._message["content"]):
            content |= {"input": json.loads(block.text)} if block.kind == "call" else {content["type"]: block.text}
        return self._message

    def ping(self) -> bytes:
        return self.frame({"type": "ping"})

    @staticmethod
    def error_body(error: ApiError) -> Json:
        message = str(error)
        if overflow := error.overflow:  # Claude Code compacts after these words, and fails after any others
            message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum. {message}"
        problem: Json = {"type": _ERROR_TYPES.get(error.status, error.type), "message": message}
        if error.param == "thread":  # the SDK's tool runner then goes on without one
            problem["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": problem}
