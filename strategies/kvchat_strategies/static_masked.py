"""A cache that never grows: one fixed slab per sequence, written in place. Only the mask grows.

Prefill and decode share one capacity, and a token's mask row is picked by its column in the slab,
never by its index in the prompt. So there is no 48-row mask to index at position 48.

With align=right, a ragged batch is prefilled left-aligned, then each row is rolled until all end
in the same column, where they decode together:

    prefill   a a . . . .      decode   . . a a A .
              b b b b . .               b b b b B .

Keys were rotated by position before they were stored, so moving them changes no score.
"""

from collections import abc
from dataclasses import dataclass

import numpy as np

from kvchat.plugin import MaskView, Sequence, SlabStrategy, Span, bar, require_choice

__all__ = ["StaticMasked"]


@dataclass(eq=False)
class StaticMasked(SlabStrategy):
    """One fixed slab per sequence; attention reads all of it behind a mask."""

    name = "static-masked"
    places_by_position = True
    align: str = "left"

    def __post_init__(self) -> None:
        require_choice("align", self.align, ("left", "right"))

    def set_up(self) -> int:
        self._columns = np.arange(self.context, dtype=np.int32)
        self.padding: dict[int, int] = {}  # seat -> the column of position 0
        return super().set_up()

    def opened(self, sequence: Sequence) -> None:
        if sequence.seat not in self.padding:
            # Untouched memory is one shared page of zeros. Write the slab once, so that it takes its real memory.
            self.cache.clear(sequence.seat * self.context, (sequence.seat + 1) * self.context)
        self.padding[sequence.seat] = 0

    def first_slot(self, sequence: Sequence) -> int:
        return super().first_slot(sequence) + self.padding[sequence.seat]

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        if self.align == "right":
            column = max(map(len, sequences))
            for sequence in sequences:
                self._roll(sequence, column - len(sequence) if decoding else 0)

    def _roll(self, sequence: Sequence, padding: int) -> None:
        """Moves whole slots, so the roll is along the sequence, whatever shape the back end stores."""
        old = self.first_slot(sequence)
        length = len(sequence)
        self.padding[sequence.seat] = padding
        new = self.first_slot(sequence)
        if new != old:
            self.cache.copy(old, new, length)
            # Clear the old slots that the new ones do not cover.
            if new > old:
                self.cache.clear(old, min(new, old + length))
            else:
                self.cache.clear(max(old, new + length), old + length)

    def select(self, spans: list[Span], window: int | None) -> MaskView:
        rows = []
        for span in spans:
            padding = self.padding[span.sequence.seat]
            own = self._columns[padding + span.start : padding + span.stop, None]  # [queries, 1]
            oldest = (own + 1 - window).clip(min=padding) if window else padding
            rows.append((self._columns >= oldest) & (self._columns <= own))  # [queries, capacity]
        return MaskView([span.sequence.seat for span in spans], [len(row) for row in rows], np.concatenate(rows))

    def draw(self, width: int) -> list[str]:
        lines = [f"{self.context} slots a slab, all read.  █ token, unmasked  ▒ some  · masked"]
        for sequence in self.sequences:
            held = range(self.padding[sequence.seat], self.padding[sequence.seat] + len(sequence))
            picture = bar([column in held for column in range(self.context)], width - 24)
            lines.append(f"slab {sequence.seat:<2} {picture} {f'{held[0]}-{held[-1]}' if held else 'empty'}")
        return lines
