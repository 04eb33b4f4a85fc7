"""Continuous batching: a finished row is replaced at once, and work waits while the cache is full."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from kvchat.cache.strategy import Sequence, Strategy
from kvchat.core.errors import UsageError

from .generate import Reply, Row, prefill, sample, step

Job = list[Reply] | UsageError  # the samples of one prompt, or why it cannot run


@dataclass
class _Siblings:
    """Samples that wait for a sequence. They all start from their prompt's one prefill."""

    waiting: deque[Reply]
    logits: Tensor


class Batcher:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._running: dict[Sequence, Reply] = {}
        self._siblings: dict[Sequence, _Siblings] = {}
        self._in_order: deque[Reply | UsageError] = deque()

    def run(self, jobs: Iterator[Job], ready: Callable[[], bool]) -> Iterator[Reply | UsageError]:
        """Yields in input order. While rows are running, takes a job only if `ready` says that one is there."""
        more = True
        try:
            while more or self._in_order:
                self._reseat()
                while self._in_order and (isinstance(first := self._in_order[0], UsageError) or first.finish_reason):
                    yield self._in_order.popleft()
                more = more and self._admit(jobs, ready)
                rows = [Row(*row) for row in self._running.items()]
                if rows and not any(reply.finish_reason for _, reply in rows):
                    step(self._strategy, rows)
        finally:
            for sequence in self._running:
                self._strategy.close(sequence)

    def _has_seat(self) -> bool:
        return len(self._strategy.sequences) < self._strategy.max_batch

    def _reseat(self) -> None:
        """Frees finished rows, and gives their places to waiting samples."""
        for sequence in list(self._running):
            siblings = self._siblings[sequence]
            while siblings.waiting and self._running[sequence].finish_reason:
                self._start_sibling(sequence, siblings)
            if self._running[sequence].finish_reason:
                del self._running[sequence], self._siblings[sequence]
                self._strategy.close(sequence)
        for sequence, siblings in list(self._siblings.items()):
            while siblings.waiting and self._has_seat():
                self._start_sibling(self._strategy.fork(sequence), siblings)

    def _start_sibling(self, sequence: Sequence, siblings: _Siblings) -> None:
        reply = self._running[sequence] = siblings.waiting.popleft()
        self._siblings[sequence] = siblings
        self._strategy.truncate(sequence, len(reply.prompt_ids))
        reply.cached_tokens = len(reply.prompt_ids)
        sample(self._strategy, [reply], siblings.logits)

    def _admit(self, jobs: Iterator[Job], ready: Callable[[], bool]) -> bool:
        """Prefills as many new prompts as there is room for, together. Returns whether more may come."""
        admitted: dict[Sequence, list[Reply]] = {}
        job: Job | None = []
        promised = 0  # seats that the admitted prompts' other samples will take
        while not self._in_order or (
            len(self._strategy.sequences) + promised < self._strategy.max_batch
            and not isinstance(job, UsageError)
            and ready()
        ):
            if (job := next(jobs, None)) is None:
                break
            if isinstance(job, UsageError):
                self._in_order.append(job)
                continue
            sequence = self._strategy.open()
            self._running[sequence], admitted[sequence] = job[0], job
            self._in_order.extend(job)
            promised += len(job) - 1
        if admitted:
            logits = prefill(self._strategy, [Row(sequence, replies[0]) for sequence, replies in admitted.items()])
            for (sequence, replies), own in zip(admitted.items(), logits.split(1)):
                self._siblings[sequence] = _Siblings(deque(replies[1:]), own)
            self._reseat()
        return job is not None
