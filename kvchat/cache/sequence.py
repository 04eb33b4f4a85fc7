"""A text in the cache, and its part in one pass."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .checkpoints import Checkpoints

_COMPARED_AT_ONCE = 512  # comparing slices is far quicker than a loop over tokens


@dataclass(eq=False)
class Sequence:
    """One text in the cache. Only its strategy changes it."""

    seat: int  # unique among open sequences, and below max_batch
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many tokens have ever gone through the model for it
    salt: str | None = field(default=None, repr=False)  # only sequences with one salt share. Set it while empty
    protected: int = 0  # how many first tokens are a system prompt. Set it before any are dropped
    file_ends: tuple[int, ...] = ()  # the lengths at which files end, ascending. Set them before the text gets there
    prompt_length: int | None = None  # of its latest reply. None for the user's own text or file, which is no secret

    # What dropped rows mean for all groups.
    earliest_truncation: int = 0  # truncating below it, except to 0, may compute text again
    forgotten: int = 0  # how many tokens a head has evicted, on average
    position_shift: int = 0  # from a new token's place in the text to its position for RoPE
    is_cut: bool = False  # tokens that were taken back had a say in an eviction, so a new cache would hold other rows

    # For layers that cannot go back to just any length. They are the cache manager's.
    marks: tuple[int, ...] = ()  # the lengths at which checkpoints are wanted, the most wanted first
    checkpoints: Checkpoints | None = field(default=None, repr=False)  # of recurrent layers

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        """An empty sequence is true too, so that `if sequence` tests only for None."""
        return True

    @property
    def held(self) -> int:
        """How many of its tokens the model still sees."""
        return len(self) - self.forgotten

    def first(self, length: int) -> "Sequence":
        """A copy with the same seat, to be read."""
        return replace(self, tokens=self.tokens[:length])

    def copy_from(self, parent: "Sequence") -> None:
        vars(self).update(vars(parent.first(len(parent))), seat=self.seat, computed=0)

    def take_text_of(self, other: "Sequence") -> None:
        """It goes on serving its own request."""
        own = {name: getattr(self, name) for name in ("computed", "protected", "file_ends", "prompt_length", "marks")}
        self.copy_from(other)
        vars(self).update(own)

    def reachable(self, length: int) -> int:
        """The greatest length, up to this one, from which recurrent layers can go on."""
        return self.checkpoints.reachable(length) if self.checkpoints else length

    def cut_to(self, length: int) -> None:
        del self.tokens[length:]
        self.checkpoints = self.checkpoints and self.checkpoints.cut_to(length)
        self.earliest_truncation = min(self.earliest_truncation, length)
        if not length:
            self.forgotten = 0
            self.position_shift = 0
            self.is_cut = False


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    for start in range(0, shorter, _COMPARED_AT_ONCE):
        stop = min(start + _COMPARED_AT_ONCE, shorter)
        if first[start:stop] != second[start:stop]:
            return next(index for index in range(start, stop) if first[index] != second[index])
    return shorter


class Span(NamedTuple):
    """One sequence's part of a pass: its tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    tokens: list[int]
    outputs: int = 0  # logits are wanted for this many of the last tokens
    gap: int = 0  # a trial's positions lie so much further on

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def positions(self) -> range:
        """For RoPE. They are the tokens' places in the text, unless an eviction has moved them."""
        shift = self.sequence.position_shift + self.gap
        return range(self.start + shift, self.stop + shift)


@dataclass(frozen=True)
class Usage:
    """Bytes."""

    reserved: int  # set aside for the open sequences
    used: int  # holding tokens; shared ones count once
    read: int  # by attention, in one step of each
    kept: int = 0  # besides `reserved`: set aside for finished texts, in case a prompt begins alike
    state: int = 0  # besides `reserved`: what recurrent layers need to go on
    checkpoints: int = 0  # and all their other states, of finished texts too
