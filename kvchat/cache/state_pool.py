"""The states of a model's recurrent layers, for all seats. No strategy sees them.

A row is free when no seat's sequence lists it. When none is free, the least wanted checkpoint goes.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kvchat.core.states import EMPTY, JOURNAL, MAX_REPLAYED, StatePlan, States, StateSpan, state_places
from kvchat.models.llama import Model
from kvchat.system.machine import format_bytes
from kvchat_weights import Config
from kvchat_weights.arrays import Array, Numpy, as_tensor

from .checkpoints import Checkpoints
from .seats import Seats
from .sequence import Sequence, Span

MAX_KEPT = 8  # checkpoints of one sequence
ROWS_PER_SEAT = 4  # its state, the next one, and two checkpoints
SETTLED_AFTER = 4  # tokens. Replaying more in every step would take longer than writing the state
TAKEN_BACK = 6  # tokens of earlier passes, which a draft model's guesses may be


def _rows_for(seats: int) -> int:
    """A lone sequence has room for all its checkpoints. One row is EMPTY."""
    return ROWS_PER_SEAT * seats + MAX_KEPT


def pool_bytes(config: Config, seats: int) -> int:
    _, end = state_places(config)
    return 4 * (_rows_for(seats) * end.state + seats * JOURNAL * end.inputs)


def _of(sequence: Sequence) -> Checkpoints:
    assert sequence.checkpoints
    return sequence.checkpoints


class StatePool:
    def __init__(self, states: States, seats: Seats) -> None:
        self.states = states
        self.row_bytes = states.rows[0].nbytes
        self._seats = seats

    @classmethod
    def of(cls, model: Model, seats: Seats) -> "StatePool | None":
        states = model.allocate_states(_rows_for(seats.count), seats.count)
        return states and cls(states, seats)

    def share(self, parent: Sequence, child: Sequence) -> None:
        """Rows never change, so only the journal is copied."""
        places = [token % JOURNAL for token in _of(parent).journaled]
        self.states.journal[child.seat, places] = self.states.journal[parent.seat, places]  # type: ignore[assignment]

    # Passes.

    @contextmanager
    def advancing(self, spans: list[Span], is_checkpoint: Callable[[Span], bool] | None) -> Iterator[StatePlan]:
        """The block runs the plan. The states advance only if it succeeds. Without `is_checkpoint` it is a trial."""
        planned: list[StateSpan] = []
        kept = [bool(is_checkpoint and is_checkpoint(span)) for span in spans]
        start = 0
        for span, is_kept in zip(spans, kept):
            journals = is_checkpoint is not None and len(span.tokens) <= MAX_REPLAYED
            planned.append(self._plan(span, start, journals, is_kept, taken=[each.target for each in planned]))
            start += len(span.tokens)
        yield StatePlan(self.states, planned)
        for span, own, is_kept in zip(spans, planned, kept):
            self._commit(span, own, is_kept)

    def _plan(self, span: Span, start: int, journals: bool, is_kept: bool, taken: list[int]) -> StateSpan:
        sequence = span.sequence
        count = len(span.tokens)
        own = _of(sequence).cut_to(span.start)  # a trial may have left states
        assert own.reachable(span.start) == span.start
        base = own.base(span.start)
        replayed = span.start - base
        settled = replayed + count
        if journals and not is_kept:  # the new tokens may be wrong guesses
            settled = replayed if settled > SETTLED_AFTER else 0
        if journals:
            own = own.with_room_in_journal(span.start, span.stop)
        if settled:
            furthest_back = min(len(sequence), span.stop - TAKEN_BACK) if journals else len(sequence)
            own = own.passed(max(furthest_back, 0), sparing={base, *sequence.marks})
        sequence.checkpoints = own
        target = self._free_row(taken) if settled else EMPTY
        first = base % JOURNAL
        return StateSpan(start, count, own.rows[base], sequence.seat, first, replayed, settled, target, journals)

    def _commit(self, span: Span, planned: StateSpan, is_kept: bool) -> None:
        sequence = span.sequence
        own = _of(sequence)
        if planned.journals:
            own = replace(own, journaled=range(own.journaled.start, span.stop))
        if planned.settled:
            own = own.with_row(span.start - planned.replayed + planned.settled, planned.target, not is_kept)
        if is_kept:
            own = own.without(own.kept(span.stop, sequence.marks)[MAX_KEPT - 1 :])
        sequence.checkpoints = own

    def _free_row(self, taken: Collection[int]) -> int:
        """The first, since memory is taken only as rows are used."""
        sequences = self._seats.idle + self._seats.open  # the least recently used first
        ranks: dict[int, float] = dict.fromkeys([EMPTY, *taken], -1)
        for sequence in sequences:
            own = _of(sequence)
            in_use = (own.base(len(sequence)), max(own.rows))  # they differ in a trial
            for length, row in sorted(own.rows.items()):
                rank = -1 if length in in_use else own.rank(length, sequence.marks)
                ranks[row] = min(ranks.get(row, math.inf), rank)
        free = (row for row in range(len(self.states.rows)) if row not in ranks)
        chosen = next(free, max(ranks, key=ranks.__getitem__))
        for sequence in sequences:
            own = _of(sequence)
            sequence.checkpoints = own.without([length for length, row in own.rows.items() if row == chosen])
        return chosen

    # Snapshots.

    def restore(self, sequence: Sequence, saved: dict[str, Numpy]) -> None:
        """From Checkpoints.as_arrays(), as far as the sequence has the tokens."""
        lengths = saved["lengths"].tolist()
        for length, state in zip(lengths, saved["states"]):
            if length <= len(sequence):
                row = self._free_row(taken=())
                _assign(self.states.rows[row], state)
                sequence.checkpoints = _of(sequence).with_row(length, row)
        base = max(lengths, default=0)
        replayed = range(base, min(base + len(saved["journal"]), len(sequence)))
        for token, inputs in zip(replayed, saved["journal"]):
            _assign(self.states.journal[sequence.seat, token % JOURNAL], inputs)
        sequence.checkpoints = replace(_of(sequence), journaled=replayed or range(0))

    # Reports.

    def usage(self) -> tuple[int, int]:
        """The bytes that the open sequences need to go on; and those of all other states, the idle sequences' too."""
        seats = self._seats
        held = {row for each in seats.open + seats.idle for row in _of(each).rows.values()} - {EMPTY}
        current = {_of(each).rows[_of(each).base(len(each))] for each in seats.open} - {EMPTY}
        journals = len(seats.open) * self.states.journal[0].nbytes
        return len(current) * self.row_bytes + journals, len(held - current) * self.row_bytes

    def draw(self, sequences: list[Sequence]) -> list[str]:
        lines = [f"recurrent layers: {format_bytes(self.row_bytes)} a state, and room for {len(self.states.rows) - 1}"]
        for sequence in sequences:
            own = _of(sequence)
            lengths = sorted(own.rows.keys() - own.passing - {0})
            listed = ", ".join(map(str, lengths)) or "none"
            lines.append(f"state {sequence.seat:<2} at {len(sequence)} tokens; checkpoints: {listed}")
        return lines


def _assign(target: Array, values: Numpy) -> None:
    if isinstance(target, np.ndarray):
        target[:] = values
    else:
        target.copy_(as_tensor(values))
