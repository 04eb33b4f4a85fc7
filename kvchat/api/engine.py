"""A loaded model and its cache: complete, stream and converse."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvchat.cache import reuse
from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import KvchatError, UsageError, require_at_least
from kvchat.core.naming import argument, naming
from kvchat.generation.constraints.output_spec import OutputSpec
from kvchat.generation.options import Options, overridden
from kvchat.generation.progress import Progress, progress_of
from kvchat.generation.request import Request, SharedPrompt
from kvchat.system.interrupts import uninterrupted
from kvchat.system.storage import may_replace
from kvchat.system.tensor_header import is_kv_cache
from kvchat.text.messages import Prompt, are_ids, check_messages, declared_tools, unpack, variables_of
from kvchat.text.prompts import Prompter
from kvchat.text.streaming import decode
from kvchat.text.tools import Tool

from .batch import Batch, Job, as_result
from .completion import Completion
from .conversation import Conversation
from .frontend import Frontend
from .stream import Stream
from .transcript import Messages, Transcript
from .window import OpeningLengths


class Engine:
    """Made by kvchat.load(). Threads may share it; a forked process must load its own."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    # Replies.

    def complete(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Completion:
        """A text is the user's message, unless it is `raw` or the checkpoint has no chat template. Ids are raw."""
        return self.stream(prompt, options, system=system, raw=raw).finish()

    def stream(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Stream:
        return self.stream_samples(prompt, options, system=system, raw=raw, samples=1)[0]

    def stream_samples(
        self,
        prompt: Prompt,
        options: Options | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        samples: int,
    ) -> list[Stream]:
        """Several replies to one prompt, from one prefill."""
        require_at_least(argument("samples"), samples, 1)
        with self._frontend.lock:
            ids, made = self._requests(prompt, options, system, raw, samples)
            requests = list(made)
            for request in requests:
                request.lasting_tokens = len(ids)
            return [Stream(self._frontend, request) for request in requests]

    def advance(self, streams: Iterable[Stream]) -> None:
        """One round of work for those who poll() their streams. The first get the seats, and later ones are paused."""
        self._frontend.advance([stream._request for stream in streams])  # noqa: SLF001 (private only to keep it from users)

    def count_replies(self) -> tuple[int, int]:
        """How many are running, and how many wait for a seat."""
        with self._frontend.lock:
            return len(self._frontend.scheduler.running), len(self._frontend.scheduler.waiting)

    @property
    def progress(self) -> Progress | None:
        """Of the running reply that has the most of its prompt left to read. Any thread may ask."""
        reading = [request for request in list(self._frontend.scheduler.running) if not request.reply_length]
        longest = max(reading, key=lambda request: len(request.prompt_ids) - request.prefilled_tokens, default=None)
        return progress_of(longest, self.strategy) if longest else None

    def complete_many(
        self,
        prompts: Iterable[Prompt | UsageError],
        options: Options | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        samples: int = 1,
        ready: Callable[[], bool] = lambda: True,
    ) -> Iterator[Completion | UsageError]:
        """In order: `samples` replies for each prompt. One error takes the place of those that a prompt cannot get.

        Prompts are read as there is room for them, and while others run, only when `ready()`.
        """
        results = self.complete_numbered(prompts, options, system=system, raw=raw, samples=samples, ready=ready)
        return (result for _, result in results)

    def complete_numbered(
        self,
        prompts: Iterable[Prompt | UsageError],
        options: Options | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        samples: int = 1,
        ready: Callable[[], bool] = lambda: True,
        in_order: bool = True,
    ) -> Iterator[tuple[int, Completion | UsageError]]:
        """As complete_many(), with each prompt's number from 0. Unless `in_order`, none waits for an earlier one."""
        if isinstance(prompts, str | bytes | Mapping):
            raise UsageError("complete_many() takes a list of prompts. Put this one in a list, or use complete().")
        require_at_least(argument("samples"), samples, 1)
        options = self.with_defaults(options)

        def job(prompt: Prompt | UsageError) -> Job:
            if isinstance(prompt, UsageError):
                return Job(error=prompt)
            with self._frontend.lock:
                try:
                    ids, requests = self._requests(prompt, options, system, raw, samples)
                    return Job(requests, prompt_ids=ids)
                except KvchatError as error:
                    return Job(error=as_result(error))

        return Batch(self._frontend, map(job, prompts), ready).results(in_order)

    def converse(self, system: str | None = None, *, transcript: Transcript | None = None) -> Conversation:
        """Starts a chat, or goes on with a transcript, which it then keeps up to date."""
        return Conversation(self._frontend, system, transcript)

    def _requests(
        self, prompt: Prompt, options: Options | None, system: str | None, raw: bool, samples: int
    ) -> tuple[list[int], Iterator[Request]]:
        """With their ids. A bad prompt raises at once. All samples but the first are made when they are asked for."""
        frontend = self._frontend
        content, continues = unpack(prompt)
        options = _with_own(prompt, self.with_defaults(options))
        tools = OutputSpec(options).shown_tools
        variables = self._variables(prompt, options, raw)
        ids = self._encode(content, system, raw, "", continues, tools, variables)
        raw = are_ids(content) or frontend.prompter.is_raw(content, raw)
        messages = [] if raw else _as_messages(content)
        reply_to_prompt = partial(
            frontend.request,
            ids,
            options,
            raw=raw,
            text_before=ids if raw or continues else None,
            assistant_prefix=check_messages(messages)[-1]["content"] if continues else "",
        )
        first = reply_to_prompt(sample=0)
        if messages:
            encode = partial(frontend.prompter.encode, system=system, tools=tools, variables=variables)
            frontend.find_openings(first, messages, encode, OpeningLengths(), continues)
        shared_prompt = SharedPrompt() if samples > 1 else None

        def request(sample: int) -> Request:
            made = reply_to_prompt(sample=sample) if sample else first
            made.shared_prompt = shared_prompt
            made.prompt_scores = first.prompt_scores
            made.protected_tokens = first.protected_tokens
            made.file_ends = first.file_ends
            made.marks = first.marks
            return made

        return ids, map(request, range(samples))

    def _variables(self, prompt: Prompt, options: Options, raw: bool) -> Mapping[str, Any]:
        """For the chat template."""
        has_template = not raw and not are_ids(unpack(prompt)[0])
        return {**variables_of(prompt), **(self._frontend.variables_for(options) if has_template else {})}

    def _encode(
        self,
        content: str | Sequence[Any],
        system: str | None,
        raw: bool,
        assistant_prefix: str,
        continues: bool,
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
    ) -> list[int]:
        if not are_ids(content):
            return self._frontend.prompter.encode(content, system, raw, assistant_prefix, continues, tools, variables)
        if system is not None or assistant_prefix or tools or variables:
            raise UsageError(naming("Token ids are taken as they are, without {system} or {tools}. Give messages."))
        return self._frontend.checked_ids(content)

    # Text and options, as a reply would use them.

    def encode(
        self, prompt: Prompt, *, system: str | None = None, raw: bool = False, assistant_prefix: str = ""
    ) -> list[int]:
        """`assistant_prefix` is the start of the reply."""
        content, continues = unpack(prompt)
        options = _with_own(prompt, Options())
        tools = OutputSpec(options).shown_tools
        variables = self._variables(prompt, options, raw)
        with self._frontend.lock:
            return self._encode(content, system, raw, assistant_prefix, continues, tools, variables)

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens, as a reply's text does."""
        with self._frontend.lock:
            return decode(self._frontend.prompter.tokenizer, self._frontend.checked_ids(ids))

    def spell(self, token: int) -> tuple[bytes, bool]:
        """Its bytes inside a text, which may be a part of a character, and whether it is a control token."""
        (token,) = self._frontend.checked_ids([token])
        tokenizer = self._frontend.prompter.tokenizer
        with self._frontend.lock:
            return tokenizer.bytes_of(token), token in tokenizer.hidden

    def with_defaults(self, options: Options | None = None, *, fallback: Mapping[str, float] | None = None) -> Options:
        """Fills in the sampling options that were left open: from the checkpoint, `fallback`, or kvchat's defaults."""
        return self._frontend.with_defaults(options, fallback)

    # The cache.

    @property
    def strategy(self) -> Strategy:
        return self._frontend.strategy

    def switch_strategy(self, strategy: str | Strategy) -> None:
        """Conversations go on, and so do open streams that fit. What is cached comes along, unless the masks differ."""
        attached = attach_beside(self.strategy, strategy, self.strategy.max_batch)
        with self._frontend.lock, uninterrupted():
            self._frontend.scheduler.switch(attached)
            self._frontend.prompter.context = attached.max_text_tokens

    def draw_cache(self, width: int, *, cache_salt: str | None = None) -> list[str]:
        """The strategy's drawing of the open sequences that have this salt."""
        with self._frontend.lock:
            cache = self._frontend.cache
            sequences = [sequence for sequence in cache.seats.open if sequence.salt == cache_salt]
            return cache.draw(width, sequences)

    @property
    def paused_bytes(self) -> int:
        """What the replies that have lost their seats take outside the cache."""
        with self._frontend.lock:
            return self._frontend.scheduler.paused.nbytes

    def save_cache(self, path: str | os.PathLike[str], ids: Sequence[int], *, cache_salt: str | None = None) -> None:
        """Writes the keys and values of `ids`, such as a reply's `prompt_ids`. What is not cached is computed."""
        frontend = self._frontend
        ids = frontend.checked_ids(ids)
        options = Options(max_tokens=1, cache_salt=cache_salt)
        with frontend.lock:
            cache = frontend.cache
            sequence = reuse.holding(cache.placements, cache.seats, ids, cache_salt)
            if ids and sequence is None:
                request = frontend.request(ids, options, raw=True)
                request.protected_tokens = reuse.protected_in(cache.seats, ids, cache_salt)
                request.file_ends = reuse.file_ends_in(cache.seats, ids, cache_salt)
                Stream(frontend, request).finish()
                sequence = reuse.holding(cache.placements, cache.seats, ids, cache_salt)
            frontend.save_cache(Path(path), sequence, len(ids))

    def load_cache(self, path: str | os.PathLike[str], *, cache_salt: str | None = None) -> list[int]:
        """Returns the ids that a prompt now need not compute: none, with a warning, if the file does not fit."""
        return self._frontend.load_cache(Path(path), owner=None, salt=Options(cache_salt=cache_salt).cache_salt)

    @staticmethod
    def can_save_cache(path: str | os.PathLike[str]) -> bool:
        """False if something other than a cache is there, which save_cache() would refuse to replace."""
        return may_replace(Path(path), is_kv_cache)


def prompter_of(engine: Engine) -> Prompter:
    """For the server, whose one thread for the engine may use it."""
    return engine._frontend.prompter  # noqa: SLF001 (it is no part of the public class)


def _as_messages(content: Any) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else list(map(dict, content))


def _with_own(prompt: Prompt, options: Options) -> Options:
    """A prompt that is a mapping may bring options, which override the call's. Messages may bring tools."""
    if isinstance(prompt, Mapping) and prompt.get("options") is not None:
        options = overridden(options, prompt["options"])
    if not options.tools and (declared := declared_tools(unpack(prompt)[0])):
        options = replace(options, tools=declared)
    return options
