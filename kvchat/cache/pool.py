"""Room in a pool that the seats share. Under a strategy without one, every sequence always has room."""

from .placement import Placement
from .seats import Seats
from .sequence import Sequence

Lengths = dict[Sequence, int]  # to which sequences are to grow


def fits(placements: list[Placement], lengths: Lengths, newcomer: int = 0) -> bool:
    return all(placement.fits(lengths, newcomer) for placement in placements)


def would_fit(placements: list[Placement], seats: Seats, lengths: Lengths, newcomer: int = 0) -> bool:
    """Once all others have given way, but for the user's own."""
    users = [sequence for sequence in seats.open if sequence not in lengths and sequence not in seats.lent]
    with seats.reporting([*lengths, *users]):
        return fits(placements, lengths, newcomer)


def giving_way(seats: Seats, lengths: Lengths) -> list[Sequence]:
    """In order: idle ones, sparing live conversations' if possible, and then the latest replies'."""
    in_order = dict.fromkeys([*seats.unowned, *seats.idle, *reversed(seats.lent)])
    return [sequence for sequence in in_order if sequence not in lengths]
