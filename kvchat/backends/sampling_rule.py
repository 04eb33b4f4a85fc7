"""What a back end is told in order to draw a token."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Rule(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float


class SampleInput(NamedTuple):
    """All that decides one token."""

    logits: "Tensor"  # [vocab]
    scores: "Tensor"  # the logits after penalties and the mask
    rule: Rule
    draw: float  # a random number in (0, 1]
