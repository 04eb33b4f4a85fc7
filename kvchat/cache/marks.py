"""Where a reply's prefill is cut, so that the recurrent layers' state there is kept as a checkpoint."""

from .blocks import BLOCK
from .reuse import Claim
from .seats import Seats
from .sequence import common_prefix

WORTH_A_GUESS = 256  # tokens since the checkpoint before


def guessed_mark(length: int, before: int) -> tuple[int, ...]:
    """It lies between blocks, where the cache on disk looks for states. So it shows no more than reuse does."""
    mark = length - length % BLOCK
    return (mark,) if mark - before >= WORTH_A_GUESS else ()


def shared_with_others(claim: Claim, seats: Seats) -> int:
    others = [other for other in seats.open + seats.idle if other.salt == claim.salt]
    return max((common_prefix(other.tokens, claim.tokens) for other in others), default=0)


def marks_for(claim: Claim, cached: int, shared: int) -> tuple[int, ...]:
    """Where two prompts have parted, a third may."""
    end = claim.prompt_length or 0
    marks = tuple(dict.fromkeys(mark for mark in claim.marks if 0 < mark < end))
    parting = min(shared, end - 1)
    return marks + guessed_mark(parting, before=max([cached, *(mark for mark in marks if mark <= parting)]))
