"""What a cache holds and reads, over all its groups. Reports leave idle sequences out."""

from kvchat.core.plan import RaggedView

from .appending import views_of
from .placement import Placement
from .seats import Seats
from .sequence import Sequence, Span, Usage
from .state_pool import StatePool


def usage(placements: list[Placement], seats: Seats, states: StatePool | None) -> Usage:
    reserved = used = read = kept = 0
    for placement in placements:
        slot_bytes = placement.cache_group.slot_bytes
        kept += kept_slots(placement, seats) * slot_bytes
        with seats.reporting(seats.open):
            reserved += placement.reserved_slots() * slot_bytes
            used += round(placement.used_slots() * slot_bytes)
            read += _bytes_read(placement, seats.open)
    return Usage(reserved, used, read, kept, *(states.usage() if states else ()))


def kept_slots(placement: Placement, seats: Seats) -> int:
    """Those that only idle sequences hold, and those that the strategy keeps for adopt()."""
    with seats.reporting(seats.open):
        for_open = placement.reserved_slots()
    return placement.reserved_slots() - for_open + placement.kept_slots()


def _bytes_read(placement: Placement, sequences: list[Sequence]) -> int:
    """By each sequence's latest token."""
    group = placement.cache_group
    config = placement.model.config
    latest = [Span(each, len(each) - 1, each.tokens[-1:]) for each in sequences if len(each)]
    if not latest:
        return 0
    rows = 0  # of single heads
    for window, view in views_of(placement, latest).items():
        readers = [config.readers_of(number) * (spec.window == window) for number, spec in group.layers.items()]
        if isinstance(view, RaggedView):
            rows += int(view.lengths.clip(0, view.window).sum((1, 2)) @ readers)
        else:
            rows += sum(len(segment.slots) for segment in view.segments()) * sum(readers) * group.kv_heads
    return round(rows * placement.share_read * group.slot_bytes / (len(group.layers) * group.kv_heads))


def drawing(placements: list[Placement], seats: Seats, sequences: list[Sequence], width: int) -> list[str]:
    lines = []
    with seats.reporting(sequences):
        for placement in placements:
            if len(placements) > 1:
                lines.append(f"{placement.cache_group}:")
            lines += placement.draw(width)
    return lines
