"""A loaded model and its cache: complete, stream and converse."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sizing import require_cache_fits
from kvchat.cache.strategy import Sequence, Strategy
from kvchat.core.errors import UsageError, require_at_least
from kvchat.generation import generate
from kvchat.generation.batching import Batcher, Job
from kvchat.generation.drafting import Drafter
from kvchat.generation.generate import Reply, Row
from kvchat.generation.options import Options
from kvchat.system.storage import size_of
from kvchat.text.prompts import Prompt, Prompter

from .completion import Completion, Timings
from .conversation import Conversation
from .stream import Stream


class Engine:
    """Made by kvchat.load(). Use it from one thread at a time."""

    def __init__(self, prompter: Prompter, strategy: Strategy, drafter: Drafter | None, load_s: float) -> None:
        self._prompter, self._drafter, self._load_s = prompter, drafter, load_s
        self.strategy = strategy
        self._idle: list[Sequence] = []  # conversations' sequences between turns, oldest first
        self._streams: WeakKeyDictionary[Stream, Sequence] = WeakKeyDictionary()
        self._streaming: set[Sequence] = set()

    def complete(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Completion:
        """A text is the user's message, unless it is `raw` or the checkpoint has no chat template."""
        return self.stream(prompt, options, system=system, raw=raw).finish()

    def stream(
        self, prompt: Prompt, options: Options | None = None, *, system: str | None = None, raw: bool = False
    ) -> Stream:
        (reply,) = self._replies(prompt, options, system, raw, samples=1)
        return self._stream(reply, self._claim(), keep=False)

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
        """In order: `samples` replies for each prompt, or one error for a prompt that cannot run.

        Prompts are read as there is room for them, and while others run, only when `ready()`.
        """
        require_at_least("samples", samples, 1)
        if self._drafter:
            raise UsageError("Drafting speeds up one reply at a time, not a batch. Load the model without a draft.")

        def job(prompt: Prompt | UsageError) -> Job:
            try:
                return (
                    prompt if isinstance(prompt, UsageError) else self._replies(prompt, options, system, raw, samples)
                )
            except UsageError as error:
                return error

        self._make_room()
        for result in Batcher(self.strategy).run(map(job, prompts), ready):
            yield result if isinstance(result, UsageError) else self._summarise(result)

    def converse(self, system: str | None = None) -> Conversation:
        self._prompter.require_template()
        return Conversation(self, system)

    def _attach(self, strategy: str | Strategy, max_batch: int) -> Strategy:
        """Another cache over the same weights."""
        chosen, current = parse_strategy(strategy), self.strategy
        require_cache_fits(current, max_batch)
        return chosen.attach(current.model, current.context, max_batch, current.cache.shape.dtype)

    def _switch(self, strategy: str, kept: Sequence | None) -> Sequence:
        """Replaces the strategy. Returns an idle sequence with all of `kept` that is still valid."""
        old, new = self.strategy, self._attach(strategy, self.strategy.max_batch)
        sequence = new.open()
        if kept is not None and snapshot.mask_of(new) == snapshot.mask_of(old):
            snapshot.restore(new, sequence, snapshot.take(old, kept))
        self.strategy, self._idle = new, [sequence]
        return sequence

    def _restored(self, path: Path | None) -> Sequence:
        """An idle sequence with what the file holds, if it exists and fits this model and strategy."""
        self._idle.append(sequence := self._claim())
        if path and size_of(path) and (found := snapshot.read(path, self._prompter.checkpoint, self.strategy)):
            snapshot.restore(self.strategy, sequence, found)
        return sequence

    def _store(self, path: Path, sequence: Sequence, length: int | None = None) -> None:
        snapshot.write(path, snapshot.take(self.strategy, sequence, length), self._prompter.checkpoint, self.strategy)

    def _discard(self, sequence: Sequence | None) -> None:
        if sequence is not None and sequence in self._idle:
            self._idle.remove(sequence)
            self.strategy.close(sequence)

    def _replies(
        self, prompt: Prompt, options: Options | None, system: str | None, raw: bool, samples: int
    ) -> list[Reply]:
        ids, raw = self._prompter.encode(prompt, system, raw), self._prompter.is_raw(prompt, raw)
        replies = [self._prompter.reply(ids, options, raw, sample) for sample in range(samples)]
        self.strategy.require_room(len(ids))
        return replies

    def _make_room(self) -> None:
        """Frees what abandoned streams held and, if the cache is full, the longest idle conversation."""
        for sequence in self._streaming - set(self._streams.values()):
            self._streaming.remove(sequence)
            self.strategy.close(sequence)
        if self._idle and len(self.strategy.sequences) == self.strategy.max_batch:
            self.strategy.close(self._idle.pop(0))

    def _claim(self, previous: Sequence | None = None) -> Sequence:
        """A conversation's previous sequence if it is still cached; else an empty one."""
        if previous is not None and previous in self._idle:
            self._idle.remove(previous)
            return previous
        self._make_room()
        return self.strategy.open()

    def _stream(self, reply: Reply, sequence: Sequence, keep: bool) -> Stream:
        def advance() -> None:
            if not reply.token_ids:
                generate.prefill(self.strategy, [Row(sequence, reply)])
            elif self._drafter:
                generate.speculate(self.strategy, Row(sequence, reply), self._drafter)
            else:
                generate.step(self.strategy, [Row(sequence, reply)])

        def release(_: Completion | None) -> None:
            self._streaming.remove(sequence)
            if keep:
                self._idle.append(sequence)
            else:
                self.strategy.close(sequence)

        stream = Stream(reply, sequence, advance, self._summarise)
        stream._on_end.append(release)
        self._streaming.add(sequence)
        self._streams[stream] = sequence
        return stream

    def _summarise(self, reply: Reply) -> Completion:
        return Completion(
            text="".join(reply.pieces),
            finish_reason=reply.finish_reason or "interrupted",
            prompt_ids=reply.prompt_ids,
            token_ids=reply.token_ids,
            logprobs=reply.logprobs,
            cached_tokens=reply.cached_tokens,
            strategy=str(self.strategy),
            backend=self.strategy.model.backend.name,
            timings=Timings(self._load_s, reply.prefill_s, reply.decode_s),
        )
