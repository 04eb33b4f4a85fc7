"""Lets a strategy hand over tokens that it keeps outside any sequence, as far as all its groups have them."""

import logging
from collections.abc import Iterable

from .placement import Placement
from .reuse import rewind
from .sequence import Sequence

log = logging.getLogger(__name__)


class Adoption:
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


def _adopts_by_salt(strategy_class: type) -> bool:
    """The claim counts only if it is made where adopt() is defined, or in a subclass of that."""
    for ancestor in strategy_class.__mro__:
        if vars(ancestor).get("adopts_by_salt"):
            return True
        if "adopt" in vars(ancestor):
            break
    return False
