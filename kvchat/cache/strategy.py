"""The interface of a cache strategy, and all that strategies share.

A strategy is a dataclass whose fields are its options. It says where tokens go (`reserve`,
`extents`, `share`, `release`) and what attention reads (`select`); it never computes, tokenizes or samples.
"""

import copy
from abc import ABC, abstractmethod
from collections import abc
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kvchat.backends.base import cache_shape
from kvchat.core.errors import CacheFullError, UsageError
from kvchat.core.plan import Plan, View
from kvchat.models.llama import Model
from kvchat.system.interrupts import uninterrupted

Rows = abc.Sequence[abc.Sequence[int]] | Tensor  # token ids for each sequence


@dataclass(eq=False)
class Sequence:
    """One text in the cache. Only its strategy changes it."""

    seat: int  # unique among open sequences, and below max_batch
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many tokens have ever gone through the model for it

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        return True


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, and far quicker
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


class Span(NamedTuple):
    """One sequence's part of a pass: the positions from `start` to `stop`."""

    sequence: Sequence
    start: int
    tokens: list[int]
    outputs: int = 0  # logits are wanted for this many of the last tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Usage:
    """Bytes, over all open sequences."""

    reserved: int  # set aside for them
    used: int  # holding tokens; shared ones count once
    read: int  # by attention, in one step of each


@dataclass(eq=False)
class Strategy(ABC):
    name = ""  # the registry sets it to the entry point's

    def attach(self, model: Model, context: int, max_batch: int = 1, kv_dtype: str = "auto") -> Self:
        """A copy of this strategy with an empty cache for `max_batch` sequences of `context` tokens."""
        attached = copy.copy(self)
        attached._attach(model, context, max_batch, cache_shape(model.config, model.backend, kv_dtype).dtype)
        return attached

    def _attach(self, model: Model, context: int, max_batch: int, kv_dtype: str) -> None:
        self.model, self.context, self.max_batch, self.kv_dtype = model, context, max_batch, kv_dtype
        self.sequences: list[Sequence] = []
        self.cache, self._forward = model.with_cache(self.set_up(), kv_dtype, max_batch)

    def __str__(self) -> str:
        changed = ((f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default)
        options = ",".join(f"{name}={getattr(value, '__name__', value)}" for name, value in changed)
        return f"{self.name or type(self).__name__}:{options}".rstrip(":")

    # What callers use.

    def open(self) -> Sequence:
        seat = min(set(range(len(self.sequences) + 1)) - {sequence.seat for sequence in self.sequences})
        if seat == self.max_batch:
            raise CacheFullError(f"All {self.max_batch} sequences are open. Close one, or raise --max-batch.")
        self.sequences.append(Sequence(seat))
        return self.sequences[-1]

    def prefill(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Tensor:
        """Appends any number of tokens to each sequence. Returns [batch, vocab], for each last token."""
        rows = self._checked(sequences, tokens)
        with uninterrupted():
            self.arrange(sequences, decoding=False)
        return self._feed(sequences, rows, outputs=1)

    def step(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Tensor:
        """Appends k tokens to each sequence. Returns [batch, k, vocab]."""
        rows = self._checked(sequences, tokens)
        if len({len(row) for row in rows}) > 1:
            raise UsageError("step() takes as many tokens for every sequence. Use prefill() for a ragged batch.")
        with uninterrupted():
            self.arrange(sequences, decoding=True)
        return self._feed(sequences, rows, outputs=len(rows[0])).view(len(rows), len(rows[0]), -1)

    def truncate(self, sequence: Sequence, length: int) -> None:
        self._require_open(sequence)
        if not 0 <= length <= len(sequence):
            raise UsageError(f"Cannot truncate {len(sequence)} tokens to {length}. Give a length in between.")
        if length < len(sequence):
            with uninterrupted():
                self.release(sequence, length, len(sequence))
                del sequence.tokens[length:]

    def fork(self, sequence: Sequence) -> Sequence:
        self._require_open(sequence)
        with uninterrupted():
            child = self.open()
            child.tokens.extend(sequence.tokens)
            self.share(sequence, child)
        return child

    def close(self, sequence: Sequence) -> None:
        with uninterrupted():
            self.truncate(sequence, 0)
            self.sequences.remove(sequence)

    def usage(self) -> Usage:
        used = {slot for each in self.sequences for run in self.extents(each, 0, len(each)) for slot in run}
        latest = [Span(each, len(each) - 1, each.tokens[-1:]) for each in self.sequences if len(each)]
        windows, slot_bytes = self.model.config.windows, self.cache.shape.slot_bytes
        read = sum(
            len(segment.slots) * windows.count(window)
            for window in (self.model.windows if latest else ())
            for segment in self.select(latest, window).segments()
        )
        return Usage(self.reserved_slots() * slot_bytes, len(used) * slot_bytes, read * slot_bytes // len(windows))

    def require_room(self, length: int) -> None:
        """Raises if a sequence cannot have this many tokens."""
        if length > self.context:
            raise CacheFullError(f"{length} tokens exceed the context of {self.context}. Raise --context.")
        if length < self.joint_prefix:
            raise UsageError(
                f"The prompt has {length} tokens, fewer than prefix={self.joint_prefix}. Lower the prefix."
            )

    # What a strategy must define.

    @abstractmethod
    def set_up(self) -> int:
        """Creates the strategy's state from `model`, `context` and `max_batch`. Returns the slots that it needs."""

    @abstractmethod
    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        """The slots of these positions, in order."""

    @abstractmethod
    def select(self, spans: list[Span], window: int | None) -> View:
        """What the spans' tokens see in layers that have this sliding window. Changes nothing."""

    @abstractmethod
    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        """Gives up the sequence's last positions, after a truncation or a failed pass."""

    @abstractmethod
    def share(self, parent: Sequence, child: Sequence) -> None:
        """Gives a new sequence its parent's keys and values."""

    @abstractmethod
    def reserved_slots(self) -> int: ...

    # What a strategy may define.

    @property
    def joint_prefix(self) -> int:
        """How many first positions see one another both ways, and so are computed together."""
        return 0

    @property
    def approximate(self) -> bool:
        """Whether it attends differently from the model as trained."""
        return False

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        """Called before each prefill or step, with its batch."""

    def reserve(self, span: Span) -> None:
        """Makes the span's positions writable."""

    def adopt(self, sequence: Sequence, tokens: list[int]) -> int:
        """Gives the sequence as many of these next tokens as are already cached. Returns the count."""
        return 0

    def committed(self, span: Span) -> None:
        """Called once a span is in the cache."""

    def forget(self) -> None:
        """Drops whatever is kept only for adopt()."""

    def draw(self, width: int) -> list[str]:
        """Lines of plain text that show what is held and read."""
        return [f"sequence {each.seat}: {len(each)} tokens" for each in self.sequences]

    # From calls to plans.

    def _require_open(self, sequence: Sequence) -> None:
        if sequence not in self.sequences:
            raise UsageError("That sequence is closed or belongs to another strategy. Use one from open().")

    def _checked(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> list[list[int]]:
        rows: list[list[int]] = tokens.tolist() if isinstance(tokens, Tensor) else [list(map(int, r)) for r in tokens]
        if not sequences or len(rows) != len(sequences) or len(set(sequences)) != len(sequences) or not all(rows):
            raise UsageError("Give one or more different sequences, and one or more tokens for each.")
        for sequence, row in zip(sequences, rows):
            self._require_open(sequence)
            self.require_room(len(sequence) + len(row))
            if min(row) < 0 or max(row) >= self.model.config.vocab_size:
                raise UsageError(f"Token ids run from 0 to {self.model.config.vocab_size - 1}. Check the tokenizer.")
        return rows

    @property
    def _most_tokens_a_pass(self) -> int:
        return self.model.backend.chunk

    def _feed(self, sequences: abc.Sequence[Sequence], rows: list[list[int]], outputs: int) -> Tensor:
        """Packs short rows into one pass and cuts long ones into several, so that memory stays bounded."""
        chunk = max(self._most_tokens_a_pass, self.joint_prefix)
        logits: list[Tensor] = []
        pending: list[Span] = []
        for sequence, row in zip(sequences, rows):
            if len(sequence) < self.joint_prefix:  # what is left of it saw tokens that are gone
                row = sequence.tokens + row
                self.truncate(sequence, 0)
            row = self._not_cached(sequence, row, outputs)
            if pending and sum(len(span.tokens) for span in pending) + len(row) > chunk:
                logits.append(self._run(pending))
                pending, row = [], self._not_cached(sequence, row, outputs)
            while len(row) > chunk:
                part, row = row[:chunk], row[chunk:]
                logits.append(self._run([Span(sequence, len(sequence), part, min(max(outputs - len(row), 0), chunk))]))
            pending.append(Span(sequence, len(sequence), row, min(outputs, len(row))))
        logits.append(self._run(pending))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _not_cached(self, sequence: Sequence, row: list[int], outputs: int) -> list[int]:
        """Logits come only from computing, so the last `outputs` tokens are always left."""
        if len(row) <= outputs:
            return row
        with uninterrupted():
            count = self.adopt(sequence, row[:-outputs])
            sequence.tokens.extend(row[:count])
        return row[count:]

    def _run(self, spans: list[Span]) -> Tensor:
        with self._appending(spans):
            logits = self._forward(self._plan(spans))
        for span in spans:
            span.sequence.computed += len(span.tokens)
        return logits

    @contextmanager
    def _appending(self, spans: list[Span]) -> abc.Iterator[None]:
        """The block fills the spans' slots. Their tokens count as cached only if it succeeds."""
        try:
            with uninterrupted():
                for span in spans:
                    self.reserve(span)
            yield
            with uninterrupted():
                for span in spans:
                    span.sequence.tokens.extend(span.tokens)
                    self.committed(span)
        except BaseException:
            with uninterrupted():
                for span in spans:
                    if len(span.sequence) < span.stop:
                        self.release(span.sequence, span.start, span.stop)
            raise

    def _plan(self, spans: list[Span]) -> Plan:
        plan = Plan([], [], [], [], {window: self.select(spans, window) for window in self.model.windows})
        for span in spans:
            plan.tokens.extend(span.tokens)
            plan.positions.extend(range(span.start, span.stop))
            plan.slots.extend(slot for run in self.extents(span.sequence, span.start, span.stop) for slot in run)
            plan.outputs.extend(range(len(plan.tokens) - span.outputs, len(plan.tokens)))
        return plan


@dataclass(eq=False)
class SlabStrategy(Strategy):
    """Each sequence owns `context` consecutive slots. Only `select` is left to define.

    Slots without a token hold zeros: attention reads them behind a mask, and 0 x NaN is NaN.
    """

    def set_up(self) -> int:
        return self.max_batch * self.context

    def first_slot(self, sequence: Sequence) -> int:
        return sequence.seat * self.context

    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        return [range(self.first_slot(sequence) + start, self.first_slot(sequence) + stop)]

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        self.cache.clear(self.first_slot(sequence) + start, self.first_slot(sequence) + stop)

    def share(self, parent: Sequence, child: Sequence) -> None:
        self.cache.copy(self.first_slot(parent), self.first_slot(child), len(parent))

    def reserved_slots(self) -> int:
        return len(self.sequences) * self.context

    @property
    def _most_tokens_a_pass(self) -> int:
        """A mask has a byte for each token and slot, and is copied a few times."""
        return min(self.model.backend.chunk, max((1 << 25) // self.context, 16))
