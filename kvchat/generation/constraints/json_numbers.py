"""Patterns for the JSON numbers between two bounds, with and without an exponent. llguidance's have none.

A number's order is the power of ten of its first significant digit: 2 for 345, and -2 for 0.03.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from .lark import digit_ranges, either, repeated

MAX_DIGITS = 40  # significant ones in a fraction. 17 tell all doubles apart, and a small model would go on for ever.
_DOUBLE_DIGITS = 17
_MANTISSA_ORDERS = range(-5, _DOUBLE_DIGITS)
_SMALLEST = Decimal("5e-324")
_ZEROS = f"0{{0,{_DOUBLE_DIGITS}}}"
_POINT_ZERO = rf"(\.0{_ZEROS})?"

Bound = tuple[int | float, bool]  # a number, and whether that itself is excluded


@dataclass(frozen=True)
class Numbers:
    lows: tuple[Bound, ...] = ()
    highs: tuple[Bound, ...] = ()
    step: Fraction | None = None  # each is a multiple of it

    @property
    def whole_limits(self) -> tuple[int, int]:
        """For a number without point or exponent, which a parser reads exactly."""
        largest = 17976931348623158 * 10**292 - 1  # it still reads as a finite double
        lows = [math.floor(low) + 1 if is_excluded else math.ceil(low) for low, is_excluded in self.lows]
        highs = [math.ceil(high) - 1 if is_excluded else math.floor(high) for high, is_excluded in self.highs]
        return max([-largest, *lows]), min([largest, *highs])

    @property
    def real_limits(self) -> tuple[Fraction, Fraction]:
        """For any other, which must still obey once it is rounded to a double."""
        largest = (self._largest_real, False)
        low = max(_least_double(*bound) for bound in [(-self._largest_real, False), *self.lows])
        high = max(_least_double(-value, is_excluded) for value, is_excluded in [largest, *self.highs])
        return low, -high

    @property
    def _largest_real(self) -> float:
        """Beyond 15 digits, rounding can turn a multiple into a number that is none."""
        if self.step is None:
            return sys.float_info.max
        factor, grain = factored(self.step)
        return sys.float_info.max if factor == 1 and grain <= 0 else 10.0 ** (15 + min(grain, 0))


def factored(step: Fraction) -> tuple[int, int]:
    """A whole factor, and a power of ten: (25, -2) for 0.25."""
    exact = _decimal(step)
    significant = _significant_digits(exact)
    return int(significant), exact.adjusted() + 1 - len(significant)


def _significant_digits(number: Decimal) -> str:
    return "".join(map(str, number.as_tuple().digits)).rstrip("0")


def _least_double(bound: int | float, is_excluded: bool) -> Fraction:
    double = float(max(min(bound, sys.float_info.max), -sys.float_info.max))
    if double < bound or (double == bound and is_excluded):
        double = math.nextafter(double, math.inf)
    return Fraction(repr(double)) if math.isfinite(double) else Fraction(10**309)


@lru_cache(maxsize=256)
def number_pattern(numbers: Numbers, grain: int | None) -> str:
    """A regex for those that are multiples of 10 ** `grain`, whatever their step. Empty if there is none."""
    step = None if grain is None else Fraction(10) ** grain
    low, high = rounded_inwards(*numbers.real_limits, step)
    least, most = rounded_inwards(*numbers.whole_limits, Fraction(max(step or 1, 1)))
    patterns = [rf"-?0{_POINT_ZERO}([eE][+-]?[0-9]{{1,3}})?"] if low <= 0 <= high else []
    by_sign = {"": (low, high, least, most), "-": (-high, -low, -most, -least)}
    signs = defaultdict(list)
    for sign, limits in by_sign.items():
        signs[tuple(limit if limit > 0 else Fraction(0) for limit in limits)].append(sign)
    for (small, large, first, last), own in signs.items():
        if sizes := [*_whole(first, last, grain), *_real(small, large, grain)]:
            patterns.append(either(own) + either(sizes))
    return f"/{'|'.join(patterns)}/" if patterns else ""


def rounded_inwards(low: Fraction | int, high: Fraction | int, step: Fraction | None) -> tuple[Fraction, Fraction]:
    if step is None:
        return Fraction(low), Fraction(high)
    return math.ceil(low / step) * step, math.floor(high / step) * step


def _decimal(value: Fraction) -> Decimal:
    """Exactly, which Decimal's division would not be."""
    places = value.denominator.bit_length()
    return Decimal(f"{int(value * 10**places)}e-{places}")


class _Band(NamedTuple):
    """The positive numbers of some orders whose significant digits begin alike."""

    orders: range
    digits: list[str]  # a character class for each of the first
    width: int  # how many digits may be other than zero


def _bands(low: Fraction, high: Fraction, grain: int | None, widest: int) -> Iterator[_Band]:
    """They cover the positive numbers from `low` to `high` that are multiples of 10 ** `grain`."""
    if high <= 0 or low > high:
        return
    floor = _SMALLEST if grain is None else Decimal(f"1e{grain}")
    bottom = max(_decimal(low), floor)
    top = _decimal(high)
    first, last = map(_significant_digits, (bottom, top))

    def width_at(order: int) -> int:
        return widest if grain is None else min(order - grain + 1, widest)

    def between(order: int, start: str, end: str) -> Iterator[_Band]:
        """`end` is excluded. An empty one stands for the next order."""
        size = max(len(start), len(end))
        start = start.ljust(size, "0")
        before_end = str(int(end.ljust(size, "0")) - 1) if end else "9" * size
        if int(start) <= int(before_end):
            for digits in digit_ranges(start, before_end):
                while digits[-1] == "[0-9]":
                    digits.pop()
                yield _Band(range(order, order + 1), digits, width_at(order))

    yield _Band(range(top.adjusted(), top.adjusted() + 1), list(last), len(last))
    if bottom.adjusted() == top.adjusted():
        yield from between(top.adjusted(), first, last)
        return
    yield from between(bottom.adjusted(), first, "")
    yield from between(top.adjusted(), "1", last)
    orders_by_width = defaultdict(list)
    for order in range(bottom.adjusted() + 1, top.adjusted()):
        orders_by_width[width_at(order)].append(order)
    for width, orders in orders_by_width.items():
        yield _Band(range(orders[0], orders[-1] + 1), ["[1-9]"], width)


def _whole(low: Fraction, high: Fraction, grain: int | None) -> Iterator[str]:
    zeros = max(grain or 0, 0)
    least = max(int(low) // 10**zeros, 1)
    most = int(high) // 10**zeros
    if least <= most:
        yield _numerals(least, most) + "0" * zeros


def _numerals(least: int, most: int) -> str:
    """The whole numbers from `least` to `most`."""
    shortest = len(str(least))
    longest = len(str(most))
    spans = [(str(least), str(most))]
    patterns = []
    if shortest < longest:
        spans = [(str(least), "9" * shortest), (str(10 ** (longest - 1)), str(most))]
    if shortest + 1 < longest:
        patterns.append(f"[1-9][0-9]{{{shortest},{longest - 2}}}")
    for span in spans:
        patterns += map(_in_a_row, digit_ranges(*span))
    return either(patterns)


def _in_a_row(digits: list[str]) -> str:
    """Writes a final run of one class as a count."""
    run = next((count for count, digit in enumerate(reversed(digits)) if digit != digits[-1]), len(digits))
    return "".join(digits) if run < 3 else f"{''.join(digits[:-run])}{digits[-1]}{{{run}}}"


def _real(low: Fraction, high: Fraction, grain: int | None) -> Iterator[str]:
    """Those with a point or an exponent."""
    for band in _bands(low, high, grain, MAX_DIGITS if grain is None else _DOUBLE_DIGITS):
        orders = band.orders
        if orders[0] < 0:
            yield rf"0\.0{{{-min(orders[-1], -1) - 1},{-orders[0] - 1}}}{_digits_from(band, 0)}"
        for order in range(max(orders[0], 0), min(orders[-1] + 1, _DOUBLE_DIGITS)):
            yield rf"{_whole_part(band, order)}\.{_digits_from(band, order + 1)}"
        if orders[-1] >= _DOUBLE_DIGITS and len(orders) > 1:
            yield rf"[1-9][0-9]{{{max(orders[0], _DOUBLE_DIGITS)},{orders[-1]}}}\.{_fraction_of_large(grain)}"
        elif orders[0] >= _DOUBLE_DIGITS:
            yield rf"{_whole_part(band._replace(width=max(band.width, len(band.digits))), orders[0])}\.0{_ZEROS}"
        for shift in _MANTISSA_ORDERS:
            yield _mantissa(band, shift) + _exponent(orders[0] - shift, orders[-1] - shift)


def _fraction_of_large(grain: int | None) -> str:
    return f"[0-9]{{1,{MAX_DIGITS}}}" if grain is None else f"0{_ZEROS}"


def _mantissa(band: _Band, order: int) -> str:
    if order < 0:
        return rf"0\.{'0' * (-order - 1)}{_digits_from(band, 0)}"
    may_end = all(map(_may_be_zero, band.digits[order + 1 :]))
    return rf"{_whole_part(band, order)}(\.{_digits_from(band, order + 1)}){'?' * may_end}"


def _whole_part(band: _Band, order: int) -> str:
    given = band.digits[: order + 1]
    free = max(min(band.width, order + 1) - len(given), 0)
    zeros = order + 1 - len(given) - free
    return "".join(given) + repeated("[0-9]", free, free) + repeated("0", zeros, zeros)


def _digits_from(band: _Band, start: int) -> str:
    """One or more significant digits, from that place on. Zeros at the end may be left out."""
    given = band.digits[start:]
    free = max(band.width - start - len(given), 0)
    if not given:
        given = ["[0-9]" if free else "0"]
        free = max(free - 1, 0)
    pattern = repeated("[0-9]", 0, free) + (_ZEROS if band.width < MAX_DIGITS else "")
    while len(given) > 1 and _may_be_zero(given[-1]):
        pattern = f"({given.pop()}{pattern})?"
    return "".join(given) + pattern


def _may_be_zero(digit: str) -> bool:
    return digit.lstrip("[").startswith("0")


@lru_cache(maxsize=1024)
def _exponent(least: int, most: int) -> str:
    patterns = []
    if most >= 0:
        patterns.append(rf"\+?0{{0,2}}{_numerals(max(least, 0), most)}")
    if least <= 0:
        patterns.append(f"-0{{0,2}}{_numerals(max(-most, 0), -least)}")
    return f"[eE]{either(patterns)}"
