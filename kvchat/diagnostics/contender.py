"""One strategy in a comparison, and the sequences that it keeps from run to run."""

import time
from collections.abc import Callable

from torch import Tensor

from kvchat.cache import snapshot
from kvchat.cache.reuse import reusable
from kvchat.cache.sequence import Sequence
from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy

from .workloads import Quiz, Workload


class Contender:
    def __init__(self, strategy: Strategy, batch: int) -> None:
        self.strategy = strategy
        self._cache = strategy.cache_manager
        self.sequences = [strategy.open() for _ in range(batch)]
        self._drops_rows = strategy.evicts or any(
            any(placement.cache_group.windows) for placement in self._cache.placements
        )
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
            self._hold(sequence, context)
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

    def recall(self, quiz: Quiz) -> float:
        """The share of questions that greedy decoding would answer rightly. Each is asked on its own."""
        (sequence,) = self.sequences
        right = 0
        for question, answer in quiz.questions:
            self._hold(sequence, quiz.text)
            logits = self.strategy.step([sequence], [question + answer[:-1]])
            right += logits[0, -len(answer) :].argmax(-1).tolist() == answer
        return right / len(quiz.questions)

    def _hold(self, sequence: Sequence, context: list[int]) -> None:
        """Leaves the sequence with just these tokens."""
        strategy = self.strategy
        strategy.truncate(sequence, reusable(self._cache.placements, sequence, context))
        saved = self._contexts.get(sequence)
        if saved and not len(sequence) and saved.tokens == context[: len(saved.tokens)]:
            self._cache.restore(sequence, saved)
        if len(sequence) < len(context):
            strategy.prefill([sequence], [context[len(sequence) :]])
        if context and self._drops_rows and not (saved and saved.tokens == context):
            self._contexts[sequence] = snapshot.take(self._cache.placements, sequence)
