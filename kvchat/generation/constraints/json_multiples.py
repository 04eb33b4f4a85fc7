"""Terminals for the multiples of a step. llguidance's take no exponent, and miss 2.5 as a multiple of 0.25."""

import json
import math
from fractions import Fraction

from .json_numbers import Numbers, factored, number_pattern, rounded_inwards
from .lark import Terminals, UnenforceableError

MAX_FACTOR = 128  # a terminal is needed for each remainder at each digit
_DIGITS = 20  # significant ones: enough for 64 bits


def has_multiple(numbers: Numbers) -> bool:
    low, high = rounded_inwards(*numbers.real_limits, numbers.step)
    least, most = rounded_inwards(*numbers.whole_limits, Fraction((numbers.step or 1).numerator))
    return low <= high or least <= most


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
    low, high = rounded_inwards(*numbers.real_limits, numbers.step)
    if low > high:
        raise UnenforceableError("beside this multipleOf, a bound has over 15 digits")
    schema = {
        "type": "integer" if numbers.step.denominator == 1 else "number",
        "multipleOf": float(numbers.step),
        "minimum": float(low),
        "maximum": float(high),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"
