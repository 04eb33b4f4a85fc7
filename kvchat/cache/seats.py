"""Which sequences have a seat: the user's, running replies', and idle ones that are kept only for their tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from kvchat.core.errors import CacheFullError, UsageError
from kvchat.core.naming import naming
from kvchat.models.lock import ModelLock
from kvchat.system.interrupts import uninterrupted

from .sequence import Sequence


class Owner:
    """Stands for a conversation. While it lives, other requests spare the sequence that it used last."""

    seen: int | None = None  # a hash of the conversation as its latest reply left it
    length = 0  # its tokens then. A reply that ran ahead of its reader may have left more in the cache


class Seats:
    def __init__(self, count: int, lock: ModelLock) -> None:
        self.count = count
        self.open: list[Sequence] = []
        self.lent: list[Sequence] = []  # those of the open ones that replies have; the latest last
        self.idle: list[Sequence] = []  # the least recently used first
        self._owned: WeakKeyDictionary[Owner, Sequence] = WeakKeyDictionary()
        self._lock = lock
        self._reported: list[Sequence] | None = None

    @property
    def available(self) -> int:
        """An idle sequence's seat counts as available."""
        return self.count - len(self.open)

    @property
    def visible(self) -> list[Sequence]:
        """Includes the idle ones while a strategy places tokens, or it could take their slots for free ones."""
        if not self._lock.is_held_here:
            return self.open
        return self.open + self.idle if self._reported is None else self._reported

    @contextmanager
    def reporting(self, sequences: list[Sequence]) -> Iterator[None]:
        """Inside the block, strategies see only these."""
        self._reported = sequences
        try:
            yield
        finally:
            self._reported = None

    def require_open(self, sequence: Sequence) -> None:
        if sequence not in self.open:
            raise UsageError("That sequence is closed or belongs to another strategy. Use one from open().")

    def full_error(self) -> CacheFullError:
        return CacheFullError(naming("All {} sequences are open. Close one, or raise {max_batch}.", self.count))

    def take(self) -> Sequence:
        taken = {sequence.seat for sequence in self.open + self.idle}
        if len(taken) == self.count:
            raise self.full_error()
        sequence = Sequence(seat=min(set(range(len(taken) + 1)) - taken))
        self.open.append(sequence)
        return sequence

    def leave(self, sequence: Sequence) -> None:
        for sequences in (self.open, self.lent, self.idle):
            if sequence in sequences:
                sequences.remove(sequence)
        if owner := self.owner_of(sequence):
            del self._owned[owner]

    def park(self, sequence: Sequence, owner: Owner | None) -> None:
        self.leave(sequence)
        self.idle.append(sequence)
        if owner:
            self._owned[owner] = sequence

    def wake(self, sequence: Sequence) -> Sequence:
        self.leave(sequence)
        self.open.append(sequence)
        return sequence

    @contextmanager
    def awake(self, sequence: Sequence) -> Iterator[None]:
        """Inside the block this idle sequence is open. It is then the most recently used."""
        owner = self.owner_of(sequence)
        try:
            with uninterrupted():
                self.wake(sequence)
            yield
        finally:
            with uninterrupted():
                if sequence in self.open:
                    self.park(sequence, owner)

    # Idle sequences.

    def of(self, owner: Owner | None) -> Sequence | None:
        """The sequence that the owner used last, if nobody has taken it since."""
        return self._owned.get(owner) if owner else None

    def owner_of(self, sequence: Sequence) -> Owner | None:
        return next((owner for owner, owned in self._owned.items() if owned is sequence), None)

    @property
    def unowned(self) -> list[Sequence]:
        owned = set(self._owned.values())
        return [sequence for sequence in self.idle if sequence not in owned]

    def let_go_first(self, sequence: Sequence) -> None:
        self.idle.sort(key=lambda each: each is not sequence)

    def next_to_go(self) -> Sequence | None:
        """The least recently used, sparing live conversations' if it can. None while a seat is empty."""
        if not self.idle or self.available > len(self.idle):
            return None
        return (self.unowned or self.idle)[0]
