"""Gives a sequence those of its next tokens that are cached elsewhere."""

import logging
from collections.abc import Iterable

from .placement import Placement
from .reuse import Claim, fork_pays, offer, rewind
from .seats import Seats
from .sequence import Sequence
from .state_pool import StatePool

log = logging.getLogger(__name__)


def share(placements: list[Placement], states: StatePool | None, parent: Sequence, child: Sequence) -> None:
    for placement in placements:
        placement.share(parent, child)
    if states:
        states.share(parent, child)


class Adoption:
    """Takes what a strategy keeps outside any sequence, as far as all its groups have it."""

    def __init__(self, placements: list[Placement]) -> None:
        self._placements = placements
        self._knows_salts = _adopts_by_salt(placements[0].__class__)
        self._is_allowed = True

    def note_salts(self, sequences: Iterable[Sequence]) -> None:
        """An adopt() that knows no salts could hand a salted text to anyone, and so is never called again."""
        if self._is_allowed and not self._knows_salts and any(each.salt is not None for each in sequences):
            self._is_allowed = False
            log.warning("%s does not declare adopts_by_salt, so its adopt() is no longer used.", self._placements[0])

    def adopt(self, sequence: Sequence, row: list[int], outputs: int) -> list[int]:
        """Appends what is cached of the row. Returns the tokens that are left to compute.

        Logits come only from computing, so the last `outputs` tokens are always left.
        """
        if len(row) <= outputs or not self._is_allowed:
            return row
        start = len(sequence)
        text = sequence.tokens + row
        agreed = row[:-outputs]
        stops = []
        for placement in self._placements:
            agreed = agreed[: placement.adopt(sequence, agreed)]
            stops.append(start + len(agreed))
        sequence.tokens.extend(agreed)
        for placement, stop in zip(self._placements, stops):
            if stop > len(sequence):
                placement.release(sequence, len(sequence), stop)
        in_whole_steps = len(sequence) - len(sequence) % self._placements[0].reuse_step
        return text[rewind(self._placements, sequence, max(in_whole_steps, start, sequence.earliest_truncation)) :]


class AdoptionOfSequences:
    """With recurrent layers. A strategy's rows are of no use without a state, and only a sequence has both."""

    def __init__(self, placements: list[Placement], seats: Seats, states: StatePool) -> None:
        self._placements = placements
        self._seats = seats
        self._states = states

    def note_salts(self, sequences: Iterable[Sequence]) -> None:
        """An offer heeds them."""

    def adopt(self, sequence: Sequence, row: list[int], outputs: int) -> list[int]:
        if len(row) <= outputs:
            return row
        text = sequence.tokens + row
        claim = Claim(text, len(text) - outputs, None, sequence.salt, sequence.protected, file_ends=sequence.file_ends)
        others = [other for other in self._seats.open + self._seats.idle if len(other) > len(sequence)]
        offers = {other: offer(self._placements, other, claim, is_own=False) for other in others}
        best = max(offers, key=offers.__getitem__, default=None)
        if best and fork_pays(best, gain=offers[best] - len(sequence)):
            rewind(self._placements, sequence, 0)
            sequence.take_text_of(best)
            share(self._placements, self._states, best, sequence)
            rewind(self._placements, sequence, offers[best])
        return text[len(sequence) :]


def _adopts_by_salt(strategy_class: type) -> bool:
    """The claim counts only if it is made where adopt() is defined, or in a subclass of that."""
    for ancestor in strategy_class.__mro__:
        if vars(ancestor).get("adopts_by_salt"):
            return True
        if "adopt" in vars(ancestor):
            break
    return False
