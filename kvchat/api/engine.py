"""A loaded model and its cache: complete, stream and converse."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import KvchatError, UsageError, require_at_least
from kvchat.generation.options import Options, overridden
from kvchat.generation.request import Request, SharedPrompt
from kvchat.text.messages import Prompt, unpack
from kvchat.text.streaming import decode

from .batch import Batch, Job, as_result
from .completion import Completion
from .conversation import Conversation
from .frontend import Frontend, may_hold_a_cache
from .stream import Stream
from .transcript import Transcript


class Engine:
    """Made by kvchat.load(). Threads may share it; a forked process must load its own."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    # Replies.

    def complete(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Completion:
        """A text is the user's message, unless it is `raw` or the checkpoint has no chat template."""
        return self.stream(prompt, options, system=system, raw=raw).finish()

    def stream(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Stream:
        with self._frontend.lock:
            (request,) = self._requests(prompt, options, system, raw, samples=1)
            return Stream(self._frontend, request)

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
        if isinstance(prompts, str | bytes | Mapping):
            raise UsageError("complete_many() takes a list of prompts. Put this one in a list, or use complete().")
        require_at_least("`samples`", samples, 1)
        options = self.with_defaults(options)

        def job(prompt: Prompt | UsageError) -> Job:
            if isinstance(prompt, UsageError):
                return Job(error=prompt)
            with self._frontend.lock:
                try:
                    return Job(self._requests(prompt, options, system, raw, samples))
                except KvchatError as error:
                    return Job(error=as_result(error))

        return Batch(self._frontend, map(job, prompts), ready).results()

    def converse(self, system: str | None = None, *, transcript: Transcript | None = None) -> Conversation:
        """Starts a chat, or goes on with a transcript, which it then keeps up to date."""
        return Conversation(self, system, transcript=transcript)

    def _requests(
        self, prompt: Prompt, options: Options | None, system: str | None, raw: bool, samples: int
    ) -> Iterator[Request]:
        """A bad prompt raises at once. All samples but the first are made when they are asked for."""
        frontend = self._frontend
        content, continues = unpack(prompt)
        if isinstance(prompt, Mapping) and prompt.get("options") is not None:
            options = overridden(self.with_defaults(options), prompt["options"])
        ids = frontend.prompter.encode(content, system, raw, continues=continues)
        raw = frontend.prompter.is_raw(content, raw)
        text_before = ids if raw or continues else None
        protected = 0 if raw else frontend.protected_tokens(ids, [] if isinstance(content, str) else content, system)
        shared_prompt = SharedPrompt() if samples > 1 else None

        def request(sample: int) -> Request:
            made = frontend.request(ids, options, raw=raw, text_before=text_before, sample=sample)
            made.shared_prompt = shared_prompt
            made.protected_tokens = protected
            return made

        return chain([request(0)], map(request, range(1, samples)))

    # Text and options, as a reply would use them.

    def encode(
        self, prompt: Prompt, *, system: str | None = None, raw: bool = False, assistant_prefix: str = ""
    ) -> list[int]:
        """`assistant_prefix` is the start of the reply."""
        content, continues = unpack(prompt)
        with self._frontend.lock:
            return self._frontend.prompter.encode(content, system, raw, assistant_prefix, continues)

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens, as a reply's text does."""
        with self._frontend.lock:
            return decode(self._frontend.prompter.tokenizer, self._frontend.checked_ids(ids))

    def with_defaults(self, options: Options | None = None) -> Options:
        """Fills in the sampling options that were left to the checkpoint."""
        return self._frontend.with_defaults(options)

    # The cache.

    @property
    def strategy(self) -> Strategy:
        return self._frontend.strategy

    @strategy.setter
    def strategy(self, attached: Strategy) -> None:
        if getattr(attached, "model", None) is not self.strategy.model:
            raise UsageError("That strategy is not attached to this engine's model. Use switch_strategy().")
        with self._frontend.lock:
            self._frontend.scheduler.switch(attached)
            self._frontend.prompter.context = attached.max_text_tokens

    def switch_strategy(self, strategy: str | Strategy) -> None:
        """Conversations and open streams go on. What is cached comes along, unless the two masks differ."""
        self.strategy = attach_beside(self.strategy, strategy, self.strategy.max_batch)

    def save_cache(self, path: str | os.PathLike[str], ids: Sequence[int]) -> None:
        """Writes the keys and values of `ids`, such as a reply's `prompt_ids`. What is not cached is computed."""
        frontend = self._frontend
        ids = frontend.checked_ids(ids)
        with frontend.lock:
            sequence = frontend.scheduler.idle.holding(ids)
            if ids and sequence is None:
                request = frontend.request(ids, Options(max_tokens=1), raw=True)
                request.protected_tokens = frontend.scheduler.idle.protected_in(ids)
                Stream(frontend, request).finish()
                sequence = frontend.scheduler.idle.holding(ids)
            frontend.save_cache(Path(path), sequence, len(ids))

    def load_cache(self, path: str | os.PathLike[str]) -> list[int]:
        """Returns the ids that a prompt now need not compute: none, with a warning, if the file does not fit."""
        return self._frontend.load_cache(Path(path), owner=None)

    @staticmethod
    def can_save_cache(path: str | os.PathLike[str]) -> bool:
        """False if something other than a cache is there, which save_cache() would refuse to replace."""
        return may_hold_a_cache(Path(path))
