"""OpenAI's text completions."""

import codecs
from collections.abc import Mapping

from kvchat import Delta, TopLogprob

from ..api_request import ApiRequest, options_of, token_limit
from ..bodies import TextOrList
from ..errors import refusal
from ..job import Job
from ..wire import Json
from .completions import MAX_CHOICES, VERY_UNLIKELY, ChoicesBody, ChoicesExchange, TopCount, token_name
from .exchange import Events

MAX_TOKENS = 16  # the protocol's default


class TextBody(ChoicesBody):
    prompt: TextOrList
    echo: bool = False
    logprobs: TopCount | None = None


class TextExchange(ChoicesExchange):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def read(self, given: object) -> ApiRequest:
        body = self.body = TextBody.read(given)
        prompts = [body.prompt] if isinstance(body.prompt, str) or _are_ids(body.prompt) else body.prompt
        if not prompts or not all(isinstance(prompt, str) or _are_ids(prompt) for prompt in prompts):
            raise refusal("prompt", "must be a string, a list of token ids, or a list of either.")
        if len(prompts) * body.n > MAX_CHOICES:
            raise refusal("prompt", f"asks for more than {MAX_CHOICES} choices, with n. Split the request.")
        limit = token_limit(body, least=0 if body.echo else 1)
        options = options_of(
            body,
            max_tokens=MAX_TOKENS if limit is None else limit,
            schema=body.response_format.wanted_schema(),
            top_logprobs=body.logprobs,
            prompt_logprobs=body.echo and body.logprobs is not None,
        )
        return ApiRequest(prompts, options, body.stream, samples=body.n, echoes=body.echo, only_reads=limit == 0)

    def opening(self, job: Job) -> Events:
        self._columns: dict[int, Columns] = {}
        return super().opening(job)

    def choice(self, index: int, delta: Delta) -> Json:
        is_first = index not in self._columns
        columns = self._columns.setdefault(index, Columns(self.job.spellings))
        echo = ""
        if self.asked.echoes and is_first:
            prompt = index // self.asked.samples
            echo = self.job.echoes[prompt]
            for row in zip(self.job.prompt_ids[prompt], delta.prompt_logprobs or (), delta.prompt_top_logprobs or ()):
                columns.add(*row, echo=echo)
            columns.offset = len(echo)
        for row in zip(delta.token_ids, delta.logprobs, delta.top_logprobs or ()):
            columns.add(*row)
        logprobs = None if delta.top_logprobs is None else columns.take()
        return {"text": echo + delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


class Columns:
    """One choice's log-probabilities."""

    def __init__(self, spellings: Mapping[int, tuple[bytes, bool]]) -> None:
        self.offset = 0  # of the next token in the choice's text
        self._spellings = spellings
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[object, ...]] = []

    def add(
        self, token: int, logprob: float | None, likeliest: list[TopLogprob] | None, echo: str | None = None
    ) -> None:
        data, is_control = self._spellings[token]
        top: dict[str, float] | None = None
        if logprob is not None:
            top = {}
            for each in likeliest or ():  # two tokens may be spelled alike, and then the likelier counts
                top.setdefault(token_name(self._spellings[each.id][0]), max(each.logprob, VERY_UNLIKELY))
            top.setdefault(token_name(data), logprob)
        self._rows.append((token_name(data), logprob, top, self.offset))
        piece = self._utf8.decode(data)
        if echo is None:
            self.offset += 0 if is_control else len(piece)
        else:  # a tokenizer may have added the token, or a space before it
            spellings = (piece, piece.removeprefix(" "), "")
            self.offset += next(len(each) for each in spellings if echo.startswith(each, self.offset))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}


def _are_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int}
