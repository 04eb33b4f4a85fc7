"""From a request's progress to what users get of it."""

import json
from dataclasses import asdict

from kvchat.generation.request import Request
from kvchat.generation.scoring import Likeliest
from kvchat.text.call_stream import CallStream
from kvchat.text.parsing import Parts, ReplyParser
from kvchat.text.tokenizer import Tokenizer

from .completion import Delta, TopLogprob


class Reader:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._parser = ReplyParser(request.layout)
        self._calls = CallStream(request.layout, self._parser)
        self._tokens_read = 0

    @property
    def is_behind(self) -> bool:
        return self._tokens_read < self._request.reply_length

    def skip(self, text: str) -> None:
        """Keeps the parser in step with text that the user took by iterating, so that no delta repeats it."""
        self._parser.push(text)

    def read(self, text: str) -> Delta:
        """`text` is what the request has gained since the last call."""
        request = self._request
        start = self._tokens_read
        self._tokens_read = request.reply_length
        parts = self._parser.push(text, is_last=request.finish_reason is not None)
        self._demote_invalid_calls(parts)
        wants_top = request.top_count is not None
        prompt_logprobs: list[float | None] | None = None
        prompt_top_logprobs: list[list[TopLogprob] | None] | None = None
        if not start and request.prompt_scores is not None:  # only the first delta has them
            prompt_logprobs = [None, *(score.logprob for score in request.prompt_scores)]
            if wants_top:
                prompt_top_logprobs = [None, *(self._spelled(score.likeliest) for score in request.prompt_scores)]
        return Delta(
            text=text,
            reasoning=parts.reasoning,
            answer=parts.answer,
            tool_calls=parts.tool_calls,
            token_ids=request.tokens[len(request.prompt_ids) + start :],
            logprobs=request.logprobs[start:],
            top_logprobs=list(map(self._spelled, request.likeliest[start:])) if wants_top else None,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            finish_reason=request.finish_reason,
            call_deltas=self._calls.finish(parts.tool_calls) if request.finish_reason else self._calls.follow(),
        )

    def _demote_invalid_calls(self, parts: Parts) -> None:
        """A call that breaks its tool's schema is text, as a malformed one is."""
        for call in [call for call in parts.tool_calls if not self._request.layout.is_valid(call)]:
            parts.tool_calls.remove(call)
            parts.answer += "\n" + json.dumps(asdict(call), ensure_ascii=False)

    def _spelled(self, likeliest: Likeliest) -> list[TopLogprob]:
        spell = self._tokenizer.bytes_of
        return [TopLogprob(token, spell(token).decode(errors="replace"), logprob) for token, logprob in likeliest]


def reasoning_tokens(request: Request) -> int:
    """Those after the opening tag, with the closing one."""
    parser = ReplyParser(request.layout)
    parser.push("")
    count = 0
    for piece in request.pieces[: request.reply_length]:
        count += bool(parser.awaited_tag)
        parser.push(piece)
    return count
