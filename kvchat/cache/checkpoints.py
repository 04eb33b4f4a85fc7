"""The points in a sequence's text from which its recurrent layers can go on."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from kvchat.core.states import EMPTY, JOURNAL, MAX_REPLAYED, States
from kvchat_weights.arrays import Numpy, as_numpy

SAVED = 3  # checkpoints in a snapshot, unless more are marked
_UNMARKED = 100  # the rank of a checkpoint that only an earlier request wanted


@dataclass(frozen=True)
class Checkpoints:
    states: States = field(repr=False)
    rows: Mapping[int, int] = field(default_factory=lambda: {0: EMPTY})  # by the text's length. Forks share them
    passing: frozenset[int] = frozenset()  # the lengths that a text only passed through. Later passes drop them
    journaled: range = range(0)  # the tokens whose inputs are in the seat's journal

    def base(self, length: int) -> int:
        return max(each for each in self.rows if each <= length)

    def reachable(self, length: int) -> int:
        """The greatest length, up to this one, from which a pass can go on."""
        base = self.base(length)
        can_replay = self.journaled.start <= base and length <= min(self.journaled.stop, base + MAX_REPLAYED)
        return length if can_replay else base

    def rank(self, length: int, marks: tuple[int, ...]) -> float:
        """The higher, the sooner it goes."""
        if length in marks:
            return marks.index(length)
        return math.inf if length in self.passing else _UNMARKED

    def kept(self, length: int, marks: tuple[int, ...]) -> list[int]:
        """The lengths that a text of this length has to go back to. The most wanted first."""
        earlier = [each for each in self.rows.keys() - self.passing if 0 < each < self.base(length)]
        return sorted(earlier, key=lambda each: (self.rank(each, marks), -each))

    def with_row(self, length: int, row: int, is_passing: bool = False) -> "Checkpoints":
        passing = self.passing | {length} if is_passing else self.passing - {length}
        return replace(self, rows={**self.rows, length: row}, passing=passing)

    def without(self, lengths: Collection[int]) -> "Checkpoints":
        rows = {length: row for length, row in self.rows.items() if length not in lengths}
        return replace(self, rows=rows, passing=self.passing.difference(lengths))

    def passed(self, length: int, sparing: Collection[int]) -> "Checkpoints":
        """Without the passing states that a text of at least this length has no use for."""
        needed = self.base(length)
        return self.without([each for each in self.passing if each < needed and each not in sparing])

    def with_room_in_journal(self, start: int, stop: int) -> "Checkpoints":
        """These next tokens take the places of the oldest, even if their pass fails."""
        oldest = self.journaled.start if self.journaled.stop == start else start
        return replace(self, journaled=range(max(oldest, stop - JOURNAL), start))

    def cut_to(self, length: int) -> "Checkpoints":
        journaled = range(min(self.journaled.start, length), min(self.journaled.stop, length))
        return replace(self.without([each for each in self.rows if each > length]), journaled=journaled)

    # Saving.

    def worth_saving(self, length: int, marks: tuple[int, ...]) -> list[int]:
        """The lengths of a snapshot's states, ascending."""
        kept = self.kept(length, marks)
        count = max(SAVED, sum(each in marks for each in kept))
        return sorted({*kept[:count], self.base(length)} - {0})

    def _replayed(self, length: int) -> range:
        return range(self.base(length), self.reachable(length))

    def saved_bytes(self, length: int, lengths: list[int]) -> int:
        states = self.states
        return len(lengths) * states.rows[0].nbytes + len(self._replayed(length)) * states.journal[0, 0].nbytes

    def as_arrays(self, seat: int, length: int, lengths: list[int]) -> dict[str, Numpy]:
        """Copies of the states at `lengths`, and of what leads from the last to `length`. Files have these names."""
        return {
            "lengths": np.array(lengths, dtype=np.int64),
            "states": as_numpy(self.states.rows[[self.rows[each] for each in lengths]]),
            "journal": as_numpy(self.states.journal[seat, [token % JOURNAL for token in self._replayed(length)]]),
        }
