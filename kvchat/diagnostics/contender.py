"""One strategy in a comparison, and the sequences that it keeps from run to run."""

import time
from collections.abc import Callable

from torch import Tensor

from kvchat.cache import snapshot
from kvchat.cache.reuse import reusable
from kvchat.cache.sequence import Sequence
from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy
from kvchat.system.interrupts import uninterrupted

from .workloads import Quiz, Workload


class Contender:
    def __init__(self, strategy: Strategy, batch: int) -> None:
        self.strategy = strategy
        self._cache = strategy.cache_manager
        self.sequences = [strategy.open() for _ in range(batch)]
        self._slides = any(any(placement.cache_group.windows) for placement in self._cache.placements)
        # Each run restores its context from here, since truncating past dropped rows would compute it again.
        self._contexts: dict[Sequence, snapshot.Snapshot] = {}

    @classmethod
    def beside(cls, current: Strategy, other: str | Strategy, batch: int, kv_dtype: str | None = None) -> "Contender":
        return cls(attach_beside(current, other, batch, kv_dtype), batch)

    @property
    def is_exact(self) -> bool:
        return all(map(self.strategy.is_exact, self.sequences))

    def start_from(self, source: Strategy, held: Sequence | None, workload: Workload) -> None:
        """Copies what `held` has of the workload's context, which saves computing it."""
        if held is None:
            return
        self.sequences[0].protected = held.protected
        placements = source.cache_manager.placements
        length = reusable(placements, held, workload.context[0])
        if length and snapshot.can_move(held, placements, self._cache.placements):
            self._cache.restore(self.sequences[0], snapshot.take(placements, held, length))

    def run(self, workload: Workload, see: Callable[[Tensor], object] = lambda _: None) -> tuple[float, float]:
        """Seconds of prefill and of decoding. `see` gets each pass's logits, [batch, vocab]."""
        strategy = self.strategy
        sequences = self.sequences
        for sequence, context in zip(sequences, workload.context):
            self._hold(sequence, context, workload.length)
        strategy.forget()

        def wait_for(logits: Tensor) -> float:
            float(logits[0, 0])  # a GPU may still be working
            see(logits)
            return time.perf_counter()

        started = time.perf_counter()
        prefilled = finished = wait_for(strategy.prefill(sequences, workload.prompts))
        for column in zip(*workload.steps):
            finished = wait_for(strategy.step(sequences, [[token] for token in column])[:, 0])
        return prefilled - started, finished - prefilled

    def recall(self, quiz: Quiz) -> tuple[list[float], list[float]]:
        """For each answer, 1 if greedy decoding would give it, and its loss in nats. Each is asked for on its own."""
        (sequence,) = self.sequences
        rights = []
        losses = []
        for question, answer in quiz.questions:
            self._hold(sequence, quiz.text, quiz.length)
            logits = self.strategy.step([sequence], [question + answer[:-1]])[0, -len(answer) :].cpu()
            rights.append(float(logits.argmax(-1).tolist() == answer))
            losses.append(-float(logits.double().log_softmax(-1)[range(len(answer)), answer].sum()))
        return rights, losses

    def _hold(self, sequence: Sequence, context: list[int], grows_to: int) -> None:
        """Leaves the sequence with just these tokens, and with any compression or eviction that is due done."""
        sequence.file_ends = (len(context),) if context else ()
        self._go_back(sequence, context)
        if len(sequence) < len(context):
            self.strategy.prefill([sequence], [context[len(sequence) :]])
        with self.strategy.model.lock, uninterrupted():
            self._cache.make_room(sequence)
        will_evict = any(placement.room(sequence) < grows_to - len(context) for placement in self._cache.placements)
        if context and (self._slides or will_evict) and sequence not in self._contexts:
            self._contexts[sequence] = snapshot.take(self._cache.placements, sequence)

    def _go_back(self, sequence: Sequence, context: list[int]) -> None:
        """To as much of the context as needs no computing. A snapshot stays only if it is of this very context."""
        suitable = self.strategy.suitable_length(sequence, sequence.protected, sequence.file_ends)
        length = reusable(self._cache.placements, sequence, context[:suitable])
        saved = self._contexts.pop(sequence, None)
        begins_it = saved and saved.tokens == (context if self.strategy.compresses else context[: len(saved.tokens)])
        if saved and begins_it and length < len(saved.tokens):
            self.strategy.truncate(sequence, 0)
            self._cache.restore(sequence, saved)
        else:
            self.strategy.truncate(sequence, length)
        if saved and saved.tokens == context:
            self._contexts[sequence] = saved
