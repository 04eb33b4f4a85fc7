"""What a cache holds and reads, over all its groups. Reports leave idle sequences out."""

from .placement import Placement
from .seats import Seats
from .sequence import Sequence, Span, Usage


def usage(groups: list[Placement], seats: Seats) -> Usage:
    reserved = used = read = kept = 0
    for group in groups:
        slot_bytes = group.cache.group.slot_bytes
        kept += kept_slots(group, seats) * slot_bytes
        with seats.reporting(seats.open):
            reserved += group.reserved_slots() * slot_bytes
            used += _used_slots(group, seats.open) * slot_bytes
            read += _rows_read(group, seats.open) * slot_bytes // len(group.cache.group.layers)
    return Usage(reserved, used, read, kept)


def kept_slots(group: Placement, seats: Seats) -> int:
    """Those that only idle sequences hold, and those that the strategy keeps for adopt()."""
    with seats.reporting(seats.open):
        for_open = group.reserved_slots()
    return group.reserved_slots() - for_open + group.kept_slots()


def _used_slots(group: Placement, sequences: list[Sequence]) -> int:
    slots: set[int] = set()
    for sequence in sequences:
        slots.update(*group.extents(sequence, group.first_held(sequence), len(sequence)))
    return len(slots)


def _rows_read(group: Placement, sequences: list[Sequence]) -> int:
    """By each sequence's latest token, summed over the layers."""
    latest = [Span(each, len(each) - 1, each.tokens[-1:]) for each in sequences if len(each)]
    if not latest:
        return 0
    by_window = {
        window: sum(len(segment.slots) for segment in group.select(latest, window).segments())
        for window in group.cache.group.windows
    }
    return sum(by_window[spec.window] for spec in group.cache.group.layers.values())


def drawing(groups: list[Placement], seats: Seats, sequences: list[Sequence], width: int) -> list[str]:
    lines = []
    with seats.reporting(sequences):
        for group in groups:
            if len(groups) > 1:
                lines.append(f"{group.cache.group}:")
            lines += group.draw(width)
    return lines
