"""How far a sequence can go back, and which idle one a reply should start from."""

from typing import NamedTuple

from .placement import Placement
from .seats import Owner, Seats
from .sequence import Sequence, common_prefix

COPIES_PER_PREFILL = 100  # at least this many tokens can be copied in the time that one takes to compute


class Claim(NamedTuple):
    """What a reply wants of the cache."""

    tokens: list[int]
    most: int  # how many of them may come from the cache
    owner: Owner | None = None
    salt: str | None = None
    protected: int = 0
    prompt_length: int | None = None
    follows_on: bool = False  # it adds to its owner's last text, and takes nothing back
    lasting: int = 0  # how many of the first tokens are worth keeping on disk
    file_ends: tuple[int, ...] = ()
    marks: tuple[int, ...] = ()


class Start(NamedTuple):
    """A reply starts with the first `length` tokens of `source`, or with a new sequence if there is none."""

    source: Sequence | None
    length: int
    forks: bool = False  # whether the source stays as it is
    outdates: bool = False  # whether that is then likely of no more use


def rewind_point(placements: list[Placement], sequence: Sequence, length: int, loosely: bool = False) -> int:
    """The greatest length, up to this one, that the sequence can go back to in all groups without computing.

    With `loosely`, that may lie before the latest eviction. What the eviction dropped then stays forgotten.
    """
    hooks = [placement.loose_rewind_point if loosely else placement.rewind_point for placement in placements]
    while (agreed := sequence.reachable(min(hook(sequence, length) for hook in hooks))) < length:
        length = agreed
    return length


def rewind(placements: list[Placement], sequence: Sequence, length: int, loosely: bool = False) -> int:
    """Goes back to this length, or as much further as it must. Never computes. Returns where it landed."""
    length = rewind_point(placements, sequence, length, loosely)
    if length < len(sequence):
        for placement in placements:
            placement.release(sequence, length, len(sequence))
    sequence.cut_to(length)
    return length


def reusable(placements: list[Placement], sequence: Sequence, tokens: list[int], loosely: bool = False) -> int:
    """How many of a text's first tokens the sequence can give without computing any."""
    return rewind_point(placements, sequence, common_prefix(sequence.tokens, tokens), loosely)


def offers(placements: list[Placement], seats: Seats, claim: Claim) -> dict[Sequence, int]:
    """How many tokens each idle sequence can give. The least recently used first."""
    own = seats.of(claim.owner)
    return {sequence: offer(placements, sequence, claim, is_own=sequence is own) for sequence in seats.idle}


def offer(placements: list[Placement], sequence: Sequence, claim: Claim, is_own: bool) -> int:
    if sequence.salt != claim.salt or (sequence.is_cut and not is_own):
        return 0
    suitable = min(placement.suitable_length(sequence, claim.protected, claim.file_ends) for placement in placements)
    shared = common_prefix(sequence.tokens, claim.tokens)
    if not is_own:
        shared = _rounded_down(sequence, shared, placements[0].reuse_step, claim.file_ends)
    return rewind_point(placements, sequence, min(shared, suitable, claim.most), loosely=is_own and claim.follows_on)


def _rounded_down(sequence: Sequence, shared: int, step: int, file_ends: tuple[int, ...]) -> int:
    """Reuse shows in `cached_tokens` and in time. If it ended anywhere, a text could be guessed by the token."""
    if sequence.prompt_length is None:
        return shared
    ends = [shared - shared % step, sequence.prompt_length, len(sequence), sequence.earliest_truncation]
    ends += set(file_ends) & set(sequence.file_ends)
    if sequence.checkpoints:
        ends += sequence.checkpoints.rows.keys() - sequence.checkpoints.passing
    return max(end for end in ends if end <= shared)


def best_start(placements: list[Placement], seats: Seats, claim: Claim) -> Start:
    offered = offers(placements, seats, claim)
    own = seats.of(claim.owner)
    overwritten = own or seats.next_to_go()
    in_place = Start(overwritten, offered[overwritten] if overwritten else 0)
    best = max(offered, key=offered.__getitem__, default=None)
    gain = offered[best] - in_place.length if best else 0
    follows_own_evictions = own and own.forgotten and claim.follows_on and in_place.length
    if best is None or not gain or follows_own_evictions:
        return in_place
    shared = offered[best]
    is_unowned = best in seats.unowned
    outdates = is_unowned and _asks_next_question(claim, best, shared)
    giving_way = seats.next_to_go()
    loses_less = outdates and len(best) - shared <= len(giving_way or ())
    loses_only_a_reply = is_unowned and shared >= max(best.marks, default=len(best))
    if loses_only_a_reply or loses_less:  # a fork would push another text out of its seat
        return Start(best, shared)
    return Start(best, shared, forks=True, outdates=outdates) if fork_pays(best, gain) else in_place


def _asks_next_question(claim: Claim, sequence: Sequence, shared: int) -> bool:
    """A template may have rewritten the loop of calls before it. But it may also be a side request, as for a title."""
    return bool(sequence.marks and claim.marks) and sequence.marks[0] <= shared and sequence.marks[0] < claim.marks[0]


def fork_pays(parent: Sequence, gain: int) -> bool:
    """A fork may copy all of its parent."""
    return gain * COPIES_PER_PREFILL > parent.held


def holding(placements: list[Placement], seats: Seats, tokens: list[int], salt: str | None) -> Sequence | None:
    """An idle sequence with all of `tokens`. It must be able to drop the last, which a reply computes again."""
    for sequence in seats.idle:
        has_all = reusable(placements, sequence, tokens) == len(tokens) > sequence.earliest_truncation
        if has_all and sequence.salt == salt and not sequence.is_cut:
            return sequence
    return None


def file_ends_in(seats: Seats, tokens: list[int], salt: str | None) -> tuple[int, ...]:
    """Those that an earlier reply has found in them."""
    idle = [sequence for sequence in seats.idle if sequence.salt == salt]
    found = [tuple(end for end in each.file_ends if each.tokens[:end] == tokens[:end]) for each in idle]
    return max(found, key=len, default=())


def protected_in(seats: Seats, tokens: list[int], salt: str | None) -> int:
    """How many of them an earlier reply has called its system prompt."""
    openings = [sequence.tokens[: sequence.protected] for sequence in seats.idle if sequence.salt == salt]
    return max((len(opening) for opening in openings if tokens[: len(opening)] == opening), default=0)
