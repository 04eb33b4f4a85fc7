"""What a cache holds and reads, over all its groups. Reports leave idle sequences out."""

from .placement import Placement
from .seats import Seats
from .sequence import Sequence, Span, Usage


def usage(placements: list[Placement], seats: Seats) -> Usage:
    reserved = used = read = kept = 0
    for placement in placements:
        slot_bytes = placement.cache_group.slot_bytes
        kept += kept_slots(placement, seats) * slot_bytes
        with seats.reporting(seats.open):
            reserved += placement.reserved_slots() * slot_bytes
            used += _used_slots(placement, seats.open) * slot_bytes
            read += _rows_read(placement, seats.open) * slot_bytes // len(placement.cache_group.layers)
    return Usage(reserved, used, read, kept)


def kept_slots(placement: Placement, seats: Seats) -> int:
    """Those that only idle sequences hold, and those that the strategy keeps for adopt()."""
    with seats.reporting(seats.open):
        for_open = placement.reserved_slots()
    return placement.reserved_slots() - for_open + placement.kept_slots()


def _used_slots(placement: Placement, sequences: list[Sequence]) -> int:
    slots: set[int] = set()
    for sequence in sequences:
        slots.update(*placement.extents(sequence, placement.first_held(sequence), len(sequence)))
    return len(slots)


def _rows_read(placement: Placement, sequences: list[Sequence]) -> int:
    """By each sequence's latest token, summed over the layers."""
    latest = [Span(each, len(each) - 1, each.tokens[-1:]) for each in sequences if len(each)]
    if not latest:
        return 0
    by_window = {
        window: sum(len(segment.slots) for segment in placement.select(latest, window).segments())
        for window in placement.cache_group.windows
    }
    return sum(by_window[spec.window] for spec in placement.cache_group.layers.values())


def drawing(placements: list[Placement], seats: Seats, sequences: list[Sequence], width: int) -> list[str]:
    lines = []
    with seats.reporting(sequences):
        for placement in placements:
            if len(placements) > 1:
                lines.append(f"{placement.cache_group}:")
            lines += placement.draw(width)
    return lines
