"""Which sequence a request gets. A finished request's stays idle, for the next one that begins alike."""

from weakref import WeakKeyDictionary

from kvchat.cache import snapshot
from kvchat.cache.sequence import Sequence, can_rewind, common_prefix, reusable
from kvchat.cache.strategy import Strategy, runner_of

from .request import Owner, Request

COPIES_PER_PREFILL = 100  # at least this many tokens can be copied in the time that one takes to compute


class IdleSequences:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._runner = runner_of(strategy)
        self._owned: WeakKeyDictionary[Owner, Sequence] = WeakKeyDictionary()
        self._prompt_lengths: WeakKeyDictionary[Sequence, int | None] = WeakKeyDictionary()

    def put(self, sequence: Sequence, owner: Owner | None, prompt_length: int | None = None) -> None:
        """A text without a `prompt_length` came from the user's file, and is no request's secret."""
        self._runner.park(sequence)
        self._prompt_lengths[sequence] = prompt_length
        if owner:
            self._owned[owner] = sequence
        self._keep_within_bound()

    def _keep_within_bound(self) -> None:
        while (excess := self._runner.kept_slots() - self._strategy.max_kept_slots) > 0:
            before = self._strategy.kept_slots()
            self._strategy.drop_kept(excess)
            if self._strategy.kept_slots() < before:
                continue
            older = self._runner.idle[:-1]
            if not older:
                return
            self._close(next((sequence for sequence in self._unowned() if sequence in older), older[0]))

    def of(self, owner: Owner | None) -> Sequence | None:
        """The sequence that the owner used last, if no other request has taken it since."""
        if owner and self._owned.get(owner) in self._runner.idle:
            return self._owned[owner]
        return None

    def holding(self, tokens: list[int], salt: str | None) -> Sequence | None:
        """An idle sequence with all of `tokens`. It must be able to drop the last, which a request computes again."""
        for sequence in self._runner.idle:
            has_all = reusable(sequence, tokens) == len(tokens) > sequence.earliest_truncation
            if has_all and sequence.salt == salt and not _is_cut(sequence):
                return sequence
        return None

    def protected_in(self, tokens: list[int], salt: str | None) -> int:
        """How many of them an earlier request has called its system prompt."""
        openings = [sequence.tokens[: sequence.protected] for sequence in self._runner.idle if sequence.salt == salt]
        return max((len(opening) for opening in openings if tokens[: len(opening)] == opening), default=0)

    # What a request may reuse.

    def offers(self, request: Request, most: int) -> dict[Sequence, int]:
        """How many of the request's first `most` tokens each idle sequence can give. The least recently used first."""
        return {sequence: self._offer(sequence, request, most) for sequence in self._runner.idle}

    def _offer(self, sequence: Sequence, request: Request, most: int) -> int:
        is_own = sequence is self.of(request.owner)
        if sequence.salt != request.salt or (_is_cut(sequence) and not is_own):
            return 0
        pinned = self._strategy.pinned_tokens(request.protected_tokens)
        if sequence.survivors and len(sequence.survivors.originals) != pinned:  # it would have evicted other tokens
            return 0
        shared = common_prefix(sequence.tokens, request.tokens)
        length = min(shared if is_own else self._rounded_down(sequence, shared), most)
        return length if can_rewind(sequence, length, loosely=is_own and request.follows_on) else 0

    def _rounded_down(self, sequence: Sequence, shared: int) -> int:
        """Reuse shows in `cached_tokens` and in time. If it ended anywhere, a text could be guessed by the token."""
        prompt_length = self._prompt_lengths[sequence]
        if prompt_length is None:
            return shared
        whole_pages = shared - shared % self._strategy.reuse_step
        ends = (whole_pages, prompt_length, len(sequence), sequence.earliest_truncation)
        return max(end for end in ends if end <= shared)

    # Taking one.

    def take(self, request: Request, most: int) -> Sequence:
        """An open sequence that holds as many of the request's first `most` tokens as are worth reusing."""
        offers = self.offers(request, most)
        own = self.of(request.owner)
        best = max(offers, key=offers.__getitem__, default=None)
        overwritten = own or self._next_to_go()
        kept = offers[overwritten] if overwritten else 0
        gain = offers[best] - kept if best else 0
        follows_own_evictions = own and own.forgotten and request.follows_on and kept
        if best is None or not gain or follows_own_evictions:
            return self._cut(overwritten, kept, request.salt)
        if best in self._unowned() and offers[best] == len(best):  # the prompt extends it, so taking it loses nothing
            return self._wake(best)
        if gain * COPIES_PER_PREFILL <= best.held:  # a fork may copy all of `best`, which would not pay
            return self._cut(overwritten, kept, request.salt)
        if overwritten:
            self._close(overwritten)
        self._runner.wake(best)
        try:
            fork = self._strategy.fork(best)
        finally:
            self._runner.park(best)
        self._runner.rewind(fork, offers[best])
        return fork

    def take_empty(self, owner: Owner | None, salt: str | None) -> Sequence:
        return self._cut(self.of(owner) or self._next_to_go(), 0, salt)

    def _cut(self, idle: Sequence | None, length: int, salt: str | None) -> Sequence:
        sequence = self._wake(idle) if idle else self._strategy.open()
        self._runner.rewind(sequence, length)
        sequence.salt = salt
        return sequence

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
        moved._prompt_lengths = self._prompt_lengths  # that strategy may have idle sequences from an earlier use
        seats = runner_of(strategy).available_seats
        if not seats:
            return moved
        movable = [sequence for sequence in self._runner.idle if snapshot.can_move(sequence, self._strategy, strategy)]
        owners = {sequence: owner for owner, sequence in self._owned.items()}
        for sequence in movable[-seats:]:
            copy = strategy.open()
            copy.salt = sequence.salt
            try:
                snapshot.restore(strategy, copy, snapshot.take(self._strategy, sequence))
            finally:
                moved.put(copy, owners.get(sequence), self._prompt_lengths[sequence])
        return moved


def _is_cut(sequence: Sequence) -> bool:
    return sequence.survivors is not None and sequence.survivors.is_cut
