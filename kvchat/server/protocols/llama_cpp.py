"""The routes of llama.cpp's server that editors call: /infill, /tokenize and /detokenize."""

import re
import time
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from pydantic import Field

from kvchat import Delta, Engine, internals

from ..api_request import NO_LIMIT, ApiRequest, options_of, token_limit
from ..bodies import Body, Closed, Open, Several, Whole, must_be
from ..job import Job, Summary
from ..notices import tell
from ..store import Store
from ..wire import Json
from .exchange import Events, Exchange, Question

# To tokenize and to detokenize, which holds up every reply meanwhile.
MAX_CHARACTERS = 1_000_000
MAX_TOKENS = 250_000


class File(Open):
    filename: str = "tmp"
    text: str


class InfillBody(Body):
    harmless = (*Body.harmless, "cache_prompt", "id_slot", "t_max_prompt_ms", "n_cache_reuse", "return_tokens")
    neutral = Body.neutral | {"n_cmpl": 1, "n_probs": 0, "grammar": "", "repeat_penalty": 1}
    remedies = Body.remedies | {
        "repeat_penalty": "Use repetition_penalty, which counts the whole text.",
        "json_schema": "Drop it.",
    }
    keeps_growing = True
    input_prefix: str
    input_suffix: str
    input_extra: Several[File] = []
    prompt: str = ""
    n_predict: Whole | None = None
    n_indent: Annotated[Whole, Field(ge=0, le=10_000), must_be("a whole number from 0 to 10000")] = 0
    t_max_predict_ms: float = 0
    samplers: list[Any] = []
    response_fields: Several[str] = []


class InfillExchange(Exchange):
    renamed: ClassVar = {"max_tokens": "n_predict"}

    def __init__(self, given: object, model: str, store: Store) -> None:
        super().__init__(given, model, store)
        self.streams = self._body.stream  # the job streams in any case, so that a line can end it

    def read(self, given: object) -> ApiRequest:
        body = self._body = InfillBody.read(given)
        if body.samplers:
            tell("The list of samplers is ignored: their order is fixed, and there is none named infill.")
        if body.seed == -1:  # a random one
            body.model_fields_set.remove("seed")
        files = [(file.filename, file.text) for file in body.input_extra]
        gap = internals.Gap(body.input_prefix, body.prompt, body.input_suffix, files)
        limit = token_limit(body, "n_predict", least=0)
        options = options_of(body, max_tokens=NO_LIMIT if limit is None else limit)
        return ApiRequest([gap], options, streams=True, only_reads=limit == 0)

    def opening(self, job: Job) -> Events:
        self._job = job
        self._text = ""
        self._first_token_at = 0.0
        yield from ()

    def write(self, choice: int, delta: Delta) -> Events:
        if self._job.has_enough:
            return
        self._first_token_at = self._first_token_at or time.monotonic()
        known = len(self._text)
        self._text += delta.text
        if end := self._early_end(known):
            self._text = self._text[:end]
            self._job.has_enough = True
        if piece := self._text[known:]:
            yield {"index": 0, "content": piece, "stop": False}

    def _early_end(self, known: int) -> int:
        """Where a line begins that has too little indentation, or that comes too late. 0 if none does."""
        indent = self._body.n_indent
        if indent and (found := re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])").search(self._text, known - indent)):
            return found.end()
        is_late = 0 < self._body.t_max_predict_ms < (time.monotonic() - self._first_token_at) * 1000
        return self._text.rfind("\n", known) + 1 if is_late else 0

    def closing(self, summary: Summary) -> Events:
        reply = summary.first
        word = summary.stop_string or ""
        is_at_limit = summary.is_cut_short or self._job.has_enough
        computed = summary.prompt_tokens - summary.cached_tokens
        timings = _timings("prompt", computed, reply.timings.prefill_s)
        timings |= _timings("predicted", summary.written_tokens, reply.timings.decode_s)
        answer = {
            "index": 0,
            "content": "" if self.streams else self._text,
            "stop": True,
            "model": self.model,
            "stop_type": "limit" if is_at_limit else "word" if word else "eos",
            "stopping_word": word,
            "truncated": False,
            "tokens_evaluated": summary.prompt_tokens,
            "tokens_predicted": summary.written_tokens,
            "tokens_cached": summary.prompt_tokens + summary.written_tokens,  # after the request, and not before it
            "timings": {"cache_n": summary.cached_tokens, **timings},
        }
        if wanted := self._body.response_fields:
            flat = answer | {f"timings/{name}": value for name, value in timings.items()}
            answer = {name: flat[name] for name in wanted if name in flat}
        self._answer = answer
        yield answer

    def whole(self) -> Json:
        return self._answer


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0,
    }


class TokenizeBody(Closed):
    harmless = ("model",)
    content: str = Field(max_length=MAX_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


def tokenize_question(given: object) -> Question:
    body = TokenizeBody.read(given)

    def answer(engine: Engine) -> Json:
        tokenizer = internals.prompter_of(engine).tokenizer
        encode = tokenizer.encode if body.parse_special else tokenizer.encode_as_text
        ids = tokenizer.first_ids * body.add_special + encode(body.content)
        if not body.with_pieces:
            return {"tokens": ids}
        entries = {token: {"id": token, "piece": _piece(tokenizer.bytes_of(token))} for token in set(ids)}
        return {"tokens": [entries[token] for token in ids]}

    return answer


def _piece(data: bytes) -> str | list[int]:
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


class DetokenizeBody(Closed):
    harmless = ("model",)
    tokens: list[Whole] = Field(max_length=MAX_TOKENS, fail_fast=True)


def detokenize_question(given: object) -> Question:
    ids = DetokenizeBody.read(given).tokens

    def answer(engine: Engine) -> Json:
        spellings = {token: engine.spell(token)[0] for token in set(ids)}
        return {"content": b"".join(map(spellings.__getitem__, ids)).decode(errors="replace")}

    return answer
