"""Rules for an object's members in any order.

Each has a parameter of 64 bits, which says what has been written: a bit for each of the first named keys, and two
counts for all others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

KEY_BITS = 36
MAX_COUNT = 2**14 - 1
_REQUIRED_COUNT = "[36:50]"
_OPTIONAL_COUNT = "[50:64]"


@dataclass(frozen=True)
class Members:
    """Each is the name of a rule for a key and its value."""

    required: list[str]
    optional: list[str]
    unnamed: list[str]
    fewest: int  # of those that are not required
    most: int | None

    def rule(self, name: str, lead: str, rest: str, closing: str) -> str:
        """It takes `lead`, one member and the rule `rest`, or else `closing`."""
        ways = [f"{lead} {member} {rest}::{change} %if {condition}" for member, change, condition in self._steps()]
        return f"{name}::_: {' | '.join([*ways, f'{closing} %if {self._is_whole()}'])}"

    def _steps(self) -> Iterator[tuple[str, str, str]]:
        has_room = self._has_room()
        # Without a bound nothing is counted, so that the parser has fewer states to tell apart.
        tally = f"incr({_OPTIONAL_COUNT})" if self.fewest or self.most is not None else "_"
        for bit, member in enumerate(self.required):
            if bit < KEY_BITS:
                yield member, f"set_bit({bit})", f"bit_clear({bit})"
            else:
                yield member, f"incr({_REQUIRED_COUNT})", f"lt({_REQUIRED_COUNT}, {len(self.required) - KEY_BITS})"
        for bit, member in enumerate(self.optional, len(self.required)):
            if bit < KEY_BITS:
                yield member, f"set_bit({bit})", f"and(bit_clear({bit}), {has_room})"
            else:
                yield member, tally, has_room
        for member in self.unnamed:
            yield member, tally, has_room

    def _has_room(self) -> str:
        if self.most is None:
            return "true"
        most = self.most
        marked = self._marked("le")
        return _any([f"and({each}, lt({_OPTIONAL_COUNT}, {max(most - count, 0)}))" for count, each in marked])

    def _is_whole(self) -> str:
        marked = self._marked("ge")[: self.fewest + 1]
        condition = _any([f"and({each}, ge({_OPTIONAL_COUNT}, {self.fewest - count}))" for count, each in marked])
        if self.required:
            condition = f"and(is_ones([0:{min(len(self.required), KEY_BITS)}]), {condition})"
        return f"and(ge({_REQUIRED_COUNT}, {max(len(self.required) - KEY_BITS, 0)}), {condition})"

    def _marked(self, comparison: str) -> list[tuple[int, str]]:
        """For each count, a condition that compares it with how many optional members have their bit set."""
        start = len(self.required)
        end = min(start + len(self.optional), KEY_BITS)
        if start >= end:
            return [(0, "true")]
        return [(count, f"bit_count_{comparison}([{start}:{end}], {count})") for count in range(end - start + 1)]


def _any(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"or({_any(conditions[:half])}, {_any(conditions[half:])})" if half else conditions[0]
