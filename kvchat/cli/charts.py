"""A comparison's charts: time against length, and error against bytes."""

import itertools
import math
import string
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kvchat.diagnostics.compare import Result
from kvchat.system.machine import format_bytes

from .output import inert, width

_NOISE = 1e-4  # a smaller difference in error is rounding
_MARGIN = 0.95  # to beat another, a cache needs no more than this share of its bytes or its error
_STROKES = "·+*~:="  # of curves


class Label(NamedTuple):
    name: str
    curve: str = ""  # the points of a sweep have the same


class Point(NamedTuple):
    label: Label
    size: int
    error: float

    def beats(self, other: "Point") -> bool:
        is_no_worse = self.size <= other.size and self.error <= other.error + _NOISE
        return is_no_worse and (self.size < other.size * _MARGIN or self.error < other.error * _MARGIN - _NOISE)


@contextmanager
def _figure(title: str, height: int, lines: list[str]) -> Iterator[Any]:
    """Adds what the block draws to `lines`."""
    import plotext

    figure = plotext.figure
    plotext.terminal.limit(False, False)
    figure.clear()
    yield figure
    columns = min(width(), 100)
    figure.plot_size(columns, height - 1)
    lines += [line.center(columns).rstrip() for line in textwrap.wrap(title, columns)]  # plotext drops a long title
    lines += [line.rstrip() for line in figure.build().string(colorless=True).splitlines()]


def time_against_length(series: list[list[Result]], lengths: list[int], name: Callable[[Result], str]) -> str:
    lines: list[str] = []
    legend = []  # plotext's own would cover the lines
    with _figure("milliseconds per token against context length", 18, lines) as figure:
        for results, marker in zip(series, itertools.cycle("*o+x#@")):
            times = [1000 / each.decode_tok_s for each in results]
            figure.draw(figure.signal(lengths, times, marker=marker).lines())
            legend.append(f"  {marker} {inert(name(results[0]))}")
        figure.ruler("x").ticks(lengths, [str(length) for length in lengths])
    return "\n".join([*lines, *legend, ""])


def errors_against_bytes(results: list[Result], labels: list[Label]) -> list[str]:
    """A chart for each kind of error that was measured, if there is more than one cache."""
    errors = {
        "KL from exact": [each.kl_from_exact for each in results],
        "share of facts missed": [None if each.recall is None else 1 - each.recall for each in results],
        "answer loss": [each.answer_loss for each in results],
    }
    if results[0].kl_from_exact is None:
        errors["perplexity"] = [each.perplexity for each in results]
    charts = []
    for title, values in errors.items():
        points = [
            Point(label, result.kv_reserved_bytes, value)
            for label, result, value in zip(labels, results, values)
            if value is not None and math.isfinite(value)
        ]
        if len(points) > 1:
            charts.append(_scatter(f"{title} against KV reserved (lower is better)", points))
    return charts


def _scatter(title: str, points: list[Point]) -> str:
    lettered = list(zip(itertools.cycle(string.ascii_uppercase), points))
    curves = dict.fromkeys(point.label.curve for point in points if point.label.curve)
    strokes = dict(zip(curves, itertools.cycle(_STROKES)))
    largest = max(point.size for point in points)
    worst = max(*(point.error for point in points), 10 * _NOISE)
    lines: list[str] = []
    with _figure(title, 14, lines) as figure:
        for curve, stroke in strokes.items():
            along = sorted((point.size, point.error) for point in points if point.label.curve == curve)
            figure.draw(figure.signal(*map(list, zip(*along)), marker=stroke).lines())
        for letter, point in reversed(lettered):
            figure.draw(figure.signal([point.size], [point.error], marker=letter))
        sizes = [largest * quarter / 4 for quarter in range(5)]
        errors = [worst * third / 3 for third in range(4)]
        figure.ruler("x").lim(0, largest).ticks(sizes, [format_bytes(size) for size in sizes])
        figure.ruler("y").lim(0, worst).ticks(errors, [f"{error:.3g}" for error in errors])
    legend = [f"{stroke * 3} {curve}" for curve, stroke in strokes.items()]
    for letter, point in lettered:
        winners = ", ".join(other for other, rival in lettered if rival.beats(point))
        verdict = f"; loses to {winners}" if winners else ""
        legend.append(f"{letter} {point.label.name}: {point.error:.3g} in {format_bytes(point.size)}{verdict}")
    lines += [textwrap.fill(inert(each), width(), initial_indent="  ", subsequent_indent="    ") for each in legend]
    return "\n".join([*lines, ""])
