"""Terminals for the multiples of a step. llguidance's take no exponent, and miss 2.5 as a multiple of 0.25."""

import json
import math
from fractions import Fraction

from .json_numbers import Numbers, as_decimal, number_pattern, rounded_inwards
from .lark import Terminals, UnenforceableError

MAX_FACTOR = 128  # a terminal is needed for each remainder at each digit
_DIGITS = 20  # significant ones: enough for 64 bits


def factored(step: Fraction) -> tuple[int, int]:
    """A whole factor, and a power of ten: (25, -2) for 0.25."""
    _, digits, exponent = as_decimal(step).as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    return int(significant), int(exponent) + len(digits) - len(significant)


def has_multiple(numbers: Numbers) -> bool:
    spans = (numbers.real_limits, numbers.whole_limits)
    whole_step = Fraction((numbers.step or 1).numerator)
    return any(low <= high for low, high in map(rounded_inwards, *zip(*spans), (numbers.step, whole_step)))


def multiples(numbers: Numbers, terminals: Terminals) -> str:
    """Each zero at the end of a number supplies a 2 and a 5 of the factor. Its other digits must supply the rest."""
    assert numbers.step
    factor, grain = factored(numbers.step)
    ways = []
    while True:
        if pattern := number_pattern(numbers, grain):
            ways.append(f"({pattern} & {_divisible(factor, terminals)})" if factor > 1 else pattern)
        if math.gcd(factor, 10) == 1:
            return " | ".join(ways)
        factor //= math.gcd(factor, 10)
        grain += 1


def _divisible(factor: int, terminals: Terminals) -> str:
    """Zero, and the numbers whose digits up to the last that is not zero are a multiple, wherever the point is."""
    end = terminals.add("/[0.]*([eE][-+0-9]*)?/")
    following: list[str] = []  # for each remainder, what may come after the next digit
    for _ in range(_DIGITS):
        bodies = []
        for remainder in range(factor):
            after = [(10 * remainder + digit) % factor for digit in range(10)]
            ways = [f'"{digit}" {end}' for digit in range(1, 10) if not after[digit]]
            ways += [f'"{digit}" {following[own]}' for digit, own in enumerate(after) if following and following[own]]
            bodies.append(terminals.add(f'"."? ({" | ".join(ways)})') if ways else "")
        following = bodies
    return terminals.add(f"/-?[0.]*/ ({' | '.join(filter(None, [end, following[0]]))})")


def plain_multiples(numbers: Numbers) -> str:
    """llguidance's rule, for a step whose factor is too large."""
    assert numbers.step
    limit = 2**53 // numbers.step * numbers.step  # it holds bounds as doubles
    low, high = rounded_inwards(*numbers.real_limits, numbers.step)
    if low > limit or high < -limit:
        raise UnenforceableError("beside this multipleOf, a bound is beyond 2^53")
    schema = {
        "type": "integer" if numbers.step.denominator == 1 else "number",
        "multipleOf": float(numbers.step),
        "minimum": float(max(low, -limit)),
        "maximum": float(min(high, limit)),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"
