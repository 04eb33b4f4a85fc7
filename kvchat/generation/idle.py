"""Which sequence a request gets. A finished request's stays idle, for the next one that begins alike."""

from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.sequence import Sequence, reusable
from kvchat.cache.strategy import Strategy, runner_of

from .request import Owner

COPIES_PER_PREFILL = 100  # at least this many tokens can be copied in the time that one takes to compute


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
        """The sequence that the owner used last, if no other request has taken it since."""
        if owner and self._owned.get(owner) in self._runner.idle:
            return self._owned[owner]
        return None

    def longest_match(self, tokens: list[int]) -> Sequence | None:
        """The idle sequence that can give most of `tokens`. In a tie, the least recently used."""
        return max(self._runner.idle, key=lambda sequence: reusable(sequence, tokens), default=None)

    def holding(self, tokens: list[int]) -> Sequence | None:
        """An idle sequence with all of `tokens`. It must be able to drop the last, which a request computes again."""
        has_all = [sequence for sequence in self._runner.idle if reusable(sequence, tokens) == len(tokens)]
        return next((sequence for sequence in has_all if sequence.earliest_truncation < len(tokens)), None)

    def protected_in(self, tokens: list[int]) -> int:
        """How many of them an earlier request has called its system prompt."""
        openings = [sequence.tokens[: sequence.protected] for sequence in self._runner.idle]
        return max((len(opening) for opening in openings if tokens[: len(opening)] == opening), default=0)

    def take(self, tokens: list[int], owner: Owner | None, follows_on: bool = False) -> Sequence:
        """An open sequence that holds as long a beginning of `tokens` as is worth reusing, and nothing else."""
        own = self.of(owner)
        if own and follows_on and own.forgotten and (length := reusable(own, tokens, loosely=True)):
            sequence = self._wake(own)
        else:
            sequence = self._choose(tokens, owner)
            length = reusable(sequence, tokens)
        self._runner.rewind(sequence, length)
        return sequence

    def _choose(self, tokens: list[int], owner: Owner | None) -> Sequence:
        def shared(sequence: Sequence | None) -> int:
            return reusable(sequence, tokens) if sequence else 0

        best = self.longest_match(tokens)
        overwritten = self.of(owner) or self._next_to_go()
        if best is not None and best in self._unowned() and shared(best) == len(best) > shared(overwritten):
            return self._wake(best)  # the prompt extends it, so taking it loses nothing
        # A fork may copy all of `best`, which pays only if it saves enough prefill.
        if best is None or (shared(best) - shared(overwritten)) * COPIES_PER_PREFILL <= best.held:
            return self._wake(overwritten) if overwritten else self._strategy.open()
        if overwritten:
            self._close(overwritten)
        self._runner.wake(best)
        try:
            return self._strategy.fork(best)
        finally:
            self._runner.park(best)

    def _unowned(self) -> list[Sequence]:
        owned = list(self._owned.values())
        return [sequence for sequence in self._runner.idle if sequence not in owned]

    def _next_to_go(self) -> Sequence | None:
        """The least recently used, sparing live conversations' if it can. None while a seat is empty."""
        if not self._runner.idle or self._runner.available_seats > len(self._runner.idle):
            return None
        return (self._unowned() or self._runner.idle)[0]

    def make_empty_seat(self) -> None:
        sequence = self._next_to_go()
        if sequence:
            self._close(sequence)

    def forget(self) -> None:
        for sequence in self._unowned():
            self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        self._strategy.close(self._wake(sequence))

    def _wake(self, sequence: Sequence) -> Sequence:
        for owner in [owner for owner, owned in self._owned.items() if owned is sequence]:
            del self._owned[owner]
        return self._runner.wake(sequence)

    def moved_to(self, strategy: Strategy) -> "IdleSequences":
        """With copies of the latest ones that fit, if their keys and values are right for that strategy."""
        moved = IdleSequences(strategy)
        seats = runner_of(strategy).available_seats
        if not seats:
            return moved
        movable = [sequence for sequence in self._runner.idle if snapshot.can_move(sequence, self._strategy, strategy)]
        owners = {sequence: owner for owner, sequence in self._owned.items()}
        for sequence in movable[-seats:]:
            copy = strategy.open()
            try:
                snapshot.restore(strategy, copy, snapshot.take(self._strategy, sequence))
            finally:
                moved.put(copy, owners.get(sequence))
        return moved
