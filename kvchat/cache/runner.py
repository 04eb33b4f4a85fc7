"""Checks the calls to a strategy, and turns them into passes through the model.

Tokens count as cached only once their pass has succeeded, and Ctrl-C never lands inside a strategy's bookkeeping.
"""

import logging
from collections import abc
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias
from weakref import ref

from kvchat.backends.cache import Cache
from kvchat.core.errors import CacheFullError, UsageError
from kvchat.core.plan import Plan, View
from kvchat.core.wording import counted
from kvchat.models.llama import Model
from kvchat.system.interrupts import uninterrupted
from kvchat_weights.arrays import Array, library_of

from .sequence import Sequence, Span, Usage

log = logging.getLogger(__name__)

Rows: TypeAlias = abc.Sequence[abc.Sequence[int]] | Array  # token ids for each sequence


class PendingTokens(NamedTuple):
    """Tokens that the device is still drawing."""

    on_device: Array
    read: abc.Callable[[], list[int]]  # waits for them


class Hooks(Protocol):
    """What a runner asks of its strategy. strategy.py explains each."""

    model: Model
    cache: Cache
    context: int
    max_batch: int
    kv_dtype: str

    @property
    def joint_prefix(self) -> int: ...
    @property
    def max_pass_tokens(self) -> int: ...
    @property
    def max_text_tokens(self) -> int: ...
    @property
    def reuse_step(self) -> int: ...
    def open(self) -> Sequence: ...
    def truncate(self, sequence: Sequence, length: int) -> None: ...
    def close(self, sequence: Sequence) -> None: ...
    def require_room(self, length: int) -> None: ...
    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None: ...
    def adopt(self, sequence: Sequence, tokens: list[int]) -> int: ...
    def reserve(self, span: Span) -> None: ...
    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]: ...
    def select(self, spans: list[Span], window: int | None) -> View: ...
    def committed(self, span: Span) -> None: ...
    def release(self, sequence: Sequence, start: int, stop: int) -> None: ...
    def share(self, parent: Sequence, child: Sequence) -> None: ...
    def reserved_slots(self) -> int: ...
    def kept_slots(self) -> int: ...


class Keeper(Protocol):
    """The scheduler, which decides what becomes of idle sequences."""

    def make_empty_seat(self) -> None: ...
    def forget(self) -> None: ...


class Runner:
    def __init__(self, strategy: Hooks) -> None:
        self._strategy = strategy
        self._lock = strategy.model.lock
        self._in_use: list[Sequence] = []
        self.idle: list[Sequence] = []  # kept only for their tokens; the least recently used first
        self._reported: abc.Callable[[Sequence], bool] | None = None  # during a report: which open ones it covers
        self._may_adopt = True
        self._adopts_by_salt = _adopts_by_salt(strategy.__class__)
        self.keeper: ref[Keeper] | None = None

    def allocate(self, slots: int) -> Cache:
        strategy = self._strategy
        self.slots = slots
        with self._lock:
            cache, self.forward = strategy.model.with_cache(slots, strategy.kv_dtype, strategy.max_batch)
        return cache

    # Seats.

    @property
    def sequences(self) -> list[Sequence]:
        """Includes the idle ones while a strategy places tokens, or it could take their slots for free ones."""
        if not self._lock.is_held_here:
            return self._in_use
        if self._reported:
            return list(filter(self._reported, self._in_use))
        return self._in_use + self.idle if self.idle else self._in_use

    @property
    def available_seats(self) -> int:
        """An idle sequence's seat counts as available."""
        return self._strategy.max_batch - len(self._in_use)

    def open(self) -> Sequence:
        with self._lock, self._placing():
            keeper = self.keeper and self.keeper()
            if keeper:
                keeper.make_empty_seat()
            if not self.available_seats:
                raise self.no_seat_error()
            if self.available_seats == len(self.idle):  # every free seat is idle, and no scheduler is left to clear one
                self._strategy.close(self.wake(self.idle[0]))
            taken = {sequence.seat for sequence in self._in_use + self.idle}
            seat = next(seat for seat in range(len(taken) + 1) if seat not in taken)
            self._in_use.append(Sequence(seat))
            return self._in_use[-1]

    def forget(self) -> None:
        with self._lock, self._placing():
            keeper = self.keeper and self.keeper()
            if keeper:
                keeper.forget()

    def no_seat_error(self) -> CacheFullError:
        return CacheFullError(f"All {self._strategy.max_batch} sequences are open. Close one, or raise `max_batch`.")

    def fork(self, sequence: Sequence) -> Sequence:
        with self._lock, self._placing():
            self._require_open(sequence)
            child = self._strategy.open()
            child.salt = sequence.salt
            child.tokens.extend(sequence.tokens)
            self._strategy.share(sequence, child)
            return child

    def truncate(self, sequence: Sequence, length: int) -> None:
        with self._lock:
            self._require_open(sequence)
            if not 0 <= length <= len(sequence):
                raise UsageError(f"Cannot truncate {len(sequence)} tokens to {length}. Give a length in between.")
            if length < len(sequence):
                self._release(sequence, length)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Truncates to a length that reusable() gave. Unlike truncate(), it never computes evicted tokens again."""
        if 0 < length < sequence.earliest_truncation:
            self._release(sequence, length)
        else:
            self._strategy.truncate(sequence, length)

    def _release(self, sequence: Sequence, length: int) -> None:
        with self._placing():
            self._strategy.release(sequence, length, len(sequence))
            del sequence.tokens[length:]

    def close(self, sequence: Sequence) -> None:
        with self._lock, self._placing():
            self._strategy.truncate(sequence, 0)
            self._in_use.remove(sequence)

    def park(self, sequence: Sequence) -> None:
        """Makes the sequence idle. It keeps its tokens until its seat is needed."""
        self._in_use.remove(sequence)
        self.idle.append(sequence)

    def wake(self, sequence: Sequence) -> Sequence:
        self.idle.remove(sequence)
        self._in_use.append(sequence)
        return sequence

    @contextmanager
    def _placing(self) -> abc.Iterator[None]:
        """Around a strategy's bookkeeping, which must see the idle sequences even in the middle of a report."""
        with uninterrupted():
            reported = self._reported
            self._reported = None
            try:
                yield
            finally:
                self._reported = reported

    @contextmanager
    def showing(
        self, sequence: Sequence | None = None, only: abc.Callable[[Sequence], bool] = lambda _: True
    ) -> abc.Iterator[None]:
        """For reports. Inside the block this idle sequence counts as open, and the strategy sees no other idle one."""
        reported = self._reported
        try:
            with uninterrupted():
                self._reported = only
                if sequence:
                    self.wake(sequence)
            yield
        finally:
            with uninterrupted():
                self._reported = reported
                if sequence and sequence in self._in_use:
                    self.park(sequence)

    def usage(self) -> Usage:
        with self._lock, self.showing():
            slot_bytes = self._strategy.cache.shape.slot_bytes
            return Usage(
                reserved=self._strategy.reserved_slots() * slot_bytes,
                used=self._slots_used() * slot_bytes,
                read=self._slots_read_by_all_layers() * slot_bytes // self._strategy.model.config.layers,
                kept=self.kept_slots() * slot_bytes,
            )

    def kept_slots(self) -> int:
        """Those that only idle sequences hold, and those that the strategy keeps for adopt()."""
        with self.showing():
            for_open = self._strategy.reserved_slots()
        with self._placing():
            return self._strategy.reserved_slots() - for_open + self._strategy.kept_slots()

    def _slots_used(self) -> int:
        slots: set[int] = set()
        for sequence in self._in_use:
            slots.update(*self._strategy.extents(sequence, sequence.forgotten, len(sequence)))
        return len(slots)

    def _slots_read_by_all_layers(self) -> int:
        model = self._strategy.model
        latest = [Span(each, len(each) - 1, each.tokens[-1:]) for each in self._in_use if len(each)]
        if not latest:
            return 0
        total = 0
        for window in model.windows:
            segments = self._strategy.select(latest, window).segments()
            total += model.config.windows.count(window) * sum(len(segment.slots) for segment in segments)
        return total

    # Checking calls.

    def require_room(self, length: int) -> None:
        context = self._strategy.max_text_tokens
        prefix = self._strategy.joint_prefix
        if length > context:
            raise CacheFullError(f"{length} tokens exceed the context of {context}. Raise `context`.")
        if length < prefix:
            raise UsageError(
                f"The prompt has {counted(length, 'token')}, fewer than prefix={prefix}. Lower the prefix."
            )

    def _require_open(self, sequence: Sequence) -> None:
        if sequence not in self._in_use:
            raise UsageError("That sequence is closed or belongs to another strategy. Use one from open().")

    def _checked(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> list[list[int]]:
        if hasattr(tokens, "tolist"):
            tokens = tokens.tolist()
        rows = [list(map(int, row)) for row in tokens]
        if not sequences or len(rows) != len(sequences) or len(set(sequences)) != len(sequences) or not all(rows):
            raise UsageError("Give one or more different sequences, and one or more tokens for each.")
        vocab = self._strategy.model.config.vocab_size
        for sequence, row in zip(sequences, rows):
            self._require_open(sequence)
            self._strategy.require_room(len(sequence) + len(row))
            if min(row) < 0 or max(row) >= vocab:
                raise UsageError(f"Token ids run from 0 to {vocab - 1}. Check the tokenizer.")
        return rows

    # From calls to passes.

    @property
    def chunk(self) -> int:
        """The most tokens in one pass. A joint prefix cannot be cut."""
        return max(self._strategy.max_pass_tokens, self._strategy.joint_prefix)

    def room_in_one_pass(self, sequence: Sequence) -> int:
        """How many tokens the next pass can append. A truncation can take these back without computing any."""
        return self.chunk

    def prefill(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Array:
        with self._lock:
            rows = self._checked(sequences, tokens)
            self.arrange(sequences, decoding=False)
            return self._feed(sequences, rows, outputs=1)

    def step(self, sequences: abc.Sequence[Sequence], tokens: Rows) -> Array:
        with self._lock:
            rows = self._checked(sequences, tokens)
            width = len(rows[0])
            if any(len(row) != width for row in rows):
                raise UsageError("step() takes as many tokens for every sequence. Use prefill() for a ragged batch.")
            self.arrange(sequences, decoding=True)
            return self._feed(sequences, rows, outputs=width).reshape(len(rows), width, -1)

    @property
    def can_step_ahead(self) -> bool:
        strategy = self._strategy
        backend = strategy.model.backend
        # Not inherited: a subclass may look at tokens, or expect step() to be called.
        is_willing = vars(strategy.__class__).get("places_by_position", False)
        return is_willing and backend.runs_ahead and not backend.has_collectives and strategy.max_batch <= self.chunk

    def step_ahead(self, sequences: abc.Sequence[Sequence], pending: PendingTokens | None, known: list[int]) -> Array:
        """One token for each sequence: first the drawn ones, then the known ones. Returns [batch, vocab].

        The pass is queued before the drawn tokens are read, so the device never waits for the host.
        """
        with self._lock:
            tokens = [0] * (len(sequences) - len(known)) + known
            rows = self._checked(sequences, [[token] for token in tokens])
            self.arrange(sequences, decoding=True)
            return self._run([Span(each, len(each), row, outputs=1) for each, row in zip(sequences, rows)], pending)

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        with self._placing():
            self._strategy.arrange(sequences, decoding)

    def skip_cached(self, sequence: Sequence, row: list[int]) -> list[int]:
        """The start of a prefill, for a caller that cuts the rest into chunks itself. Returns that rest."""
        if len(sequence) < self._strategy.joint_prefix:
            return self._start_over(sequence, row)
        self.arrange([sequence], decoding=False)
        return self._adopt(sequence, row, outputs=1)

    def _start_over(self, sequence: Sequence, row: list[int]) -> list[int]:
        """Prefix tokens attend to one another, so a partly truncated prefix must be computed again."""
        row = sequence.tokens + row
        self._strategy.truncate(sequence, 0)
        return row

    def _adopt(self, sequence: Sequence, row: list[int], outputs: int) -> list[int]:
        """Appends what the strategy already has of the row, and returns the rest.

        Logits come only from computing, so the last `outputs` tokens are always left.
        """
        self._note_salt(sequence)
        if len(row) <= outputs or not self._may_adopt:
            return row
        start = len(sequence)
        with self._placing():
            count = self._strategy.adopt(sequence, row[:-outputs])
            sequence.tokens.extend(row[:count])
            in_whole_steps = max(len(sequence) - len(sequence) % self._strategy.reuse_step, start)
            if in_whole_steps < len(sequence):
                self._release(sequence, in_whole_steps)
        return row[len(sequence) - start :]

    def _note_salt(self, sequence: Sequence) -> None:
        """An adopt() that knows no salts could hand this text to anyone, and so is never called again."""
        if sequence.salt is None or self._adopts_by_salt or not self._may_adopt:
            return
        self._may_adopt = False
        log.warning("%s does not declare adopts_by_salt, so its adopt() is no longer used.", self._strategy)

    def _feed(self, sequences: abc.Sequence[Sequence], rows: list[list[int]], outputs: int) -> Array:
        """Packs short rows into one pass and cuts long ones into several, so that memory stays bounded."""
        chunk = self.chunk
        logits: list[Array] = []
        packed: list[Span] = []
        for sequence, row in zip(sequences, rows):
            if len(sequence) < self._strategy.joint_prefix:
                row = self._start_over(sequence, row)
            row = self._adopt(sequence, row, outputs)
            room = min(self.room_in_one_pass(sequence), chunk - sum(len(span.tokens) for span in packed))
            if packed and len(row) > room:
                logits.append(self._run(packed))
                packed = []
                row = self._adopt(sequence, row, outputs)  # that pass may have computed its beginning
            while len(row) > (room := self.room_in_one_pass(sequence)):
                outputs_here = min(max(outputs - (len(row) - room), 0), room)
                logits.append(self._run([Span(sequence, len(sequence), row[:room], outputs_here)]))
                row = row[room:]
            packed.append(Span(sequence, len(sequence), row, min(outputs, len(row))))
        logits.append(self._run(packed))
        return library_of(logits[0]).concatenate(logits) if len(logits) > 1 else logits[0]

    def _run(self, spans: list[Span], pending: PendingTokens | None = None) -> Array:
        with self.appending(spans):
            plan = self._plan(spans)
            logits = self._compute(spans, replace(plan, pending=pending.on_device) if pending else plan)
            for span, token in zip(spans, pending.read() if pending else []):
                span.tokens[0] = token
        for span in spans:
            span.sequence.computed += len(span.tokens)
        return logits

    def _compute(self, spans: list[Span], plan: Plan) -> Array:
        return self.forward(plan)

    @contextmanager
    def appending(self, spans: list[Span]) -> abc.Iterator[None]:
        """The block fills the spans' slots. Their tokens count as cached only if it succeeds."""
        strategy = self._strategy
        try:
            with self._placing():
                for span in spans:
                    self._note_salt(span.sequence)
                    strategy.reserve(span)
            yield
            with self._placing():
                for span in spans:
                    span.sequence.tokens.extend(span.tokens)
                    strategy.committed(span)
        except BaseException:
            with self._placing():
                for span in spans:
                    if len(span.sequence) < span.stop:
                        strategy.release(span.sequence, span.start, span.stop)
            raise

    def _plan(self, spans: list[Span]) -> Plan:
        views = {window: self._strategy.select(spans, window) for window in self._strategy.model.windows}
        plan = Plan(tokens=[], positions=[], slots=[], outputs=[], views=views)
        for span in spans:
            plan.tokens.extend(span.tokens)
            plan.positions.extend(span.positions)
            for run in self._strategy.extents(span.sequence, span.start, span.stop):
                plan.slots.extend(run)
            plan.outputs.extend(range(len(plan.tokens) - span.outputs, len(plan.tokens)))
        return plan


def _adopts_by_salt(strategy_class: type) -> bool:
    """The claim counts only if it is made where adopt() is defined, or in a subclass of that."""
    for ancestor in strategy_class.__mro__:
        if vars(ancestor).get("adopts_by_salt"):
            return True
        if "adopt" in vars(ancestor):
            break
    return False
