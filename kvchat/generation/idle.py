"""Which sequence a request gets. A finished request's stays idle, for the next one that begins alike."""

from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.sequence import Sequence, common_prefix
from kvchat.cache.strategy import Strategy, runner_of

from .request import Owner

WORTH_COPYING = 64  # computing fewer tokens than this is as quick as copying a long sequence


class IdleSequences:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._runner = runner_of(strategy)
        self._owned: WeakKeyDictionary[Owner, Sequence] = WeakKeyDictionary()

    def put(self, sequence: Sequence, owner: Owner | None) -> None:
        self._runner.park(sequence)
        if owner:
            self._owned[owner] = sequence

    def of(self, owner: Owner | None) -> Sequence | None:
        """The one that it used last, if no other request has taken it since."""
        if owner and self._owned.get(owner) in self._runner.idle:
            return self._owned[owner]
        return None

    def longest_match(self, tokens: list[int]) -> Sequence | None:
        return _longest_match(self._runner.idle, tokens)

    def take(self, tokens: list[int], owner: Owner | None) -> Sequence:
        """One that holds as much of `tokens` as any does, and nothing else."""
        sequence = self._choose(tokens, owner)
        self._strategy.truncate(sequence, common_prefix(sequence.tokens, tokens))
        return sequence

    def _choose(self, tokens: list[int], owner: Owner | None) -> Sequence:
        best = self.longest_match(tokens)
        if best is None:
            return self._strategy.open()
        of_others = [sequence for other, sequence in self._owned.items() if other is not owner]
        spares = [sequence for sequence in self._runner.idle if sequence not in of_others]
        has_empty_seat = self._runner.available_seats > len(self._runner.idle)
        if not spares and not has_empty_seat:
            return self._wake(best)

        # There is room without overwriting another conversation.
        spare = self.of(owner) or _longest_match(spares, tokens)
        lead = common_prefix(best.tokens, tokens) - common_prefix(spare.tokens if spare else [], tokens)
        if lead > 0 and best in spares:
            return self._wake(best)
        if lead < WORTH_COPYING:
            return self._wake(spare) if spare else self._strategy.open()
        if spare:
            self._strategy.close(self._wake(spare))
        self._runner.wake(best)
        try:
            return self._strategy.fork(best)
        finally:
            self._runner.park(best)

    def _wake(self, sequence: Sequence) -> Sequence:
        for owner in [owner for owner, owned in self._owned.items() if owned is sequence]:
            del self._owned[owner]
        return self._runner.wake(sequence)

    def moved_to(self, strategy: Strategy) -> "IdleSequences":
        """With copies of the latest ones that fit, if their keys and values are right for that strategy."""
        moved = IdleSequences(strategy)
        seats = runner_of(strategy).available_seats
        if not seats or not snapshot.are_interchangeable(self._strategy, strategy):
            return moved
        owners = {sequence: owner for owner, sequence in self._owned.items()}
        for sequence in self._runner.idle[-seats:]:
            copy = strategy.open()
            try:
                snapshot.restore(strategy, copy, snapshot.take(self._strategy, sequence))
            finally:
                moved.put(copy, owners.get(sequence))
        return moved


def _longest_match(sequences: list[Sequence], tokens: list[int]) -> Sequence | None:
    """Of equals, the first, which is the least recently used."""
    return max(sequences, key=lambda sequence: common_prefix(sequence.tokens, tokens), default=None)
