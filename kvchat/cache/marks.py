"""Where a reply's prefill is cut, so that the recurrent layers' state there is kept as a checkpoint."""

from .blocks import BLOCK
from .reuse import Claim
from .seats import Seats
from .sequence import common_prefix

MARGIN = 192  # tokens before a long prompt's end, so that the next may end in another question
WORTH_A_CHECKPOINT = 256  # tokens since the one before


def marks_for(claim: Claim, cached: int, shared: int) -> tuple[int, ...]:
    """The most wanted first: the claim's own, and then two guesses at where later prompts will part from this one.

    Guesses lie between blocks, where the cache on disk looks for states, and tell no more of another's text than reuse.
    """
    end = claim.prompt_length or 0
    marks = [mark for mark in claim.marks if 0 < mark < end]
    for guess in (min(shared, end - 1), end - MARGIN):
        mark = guess - guess % BLOCK
        before = max([cached, *(each for each in marks if each <= min(mark + MARGIN, end - BLOCK))])
        if mark - before >= WORTH_A_CHECKPOINT:
            marks.append(mark)
    return tuple(dict.fromkeys(marks))


def shared_with_others(claim: Claim, seats: Seats) -> int:
    others = [other for other in seats.open + seats.idle if other.salt == claim.salt]
    return max((common_prefix(other.tokens, claim.tokens) for other in others), default=0)
