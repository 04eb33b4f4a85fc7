"""Pictures of a cache, in plain text."""

from collections.abc import Sequence

import numpy as np

from kvchat_weights.arrays import Numpy

_MAX_ROWS = 4


def bar(cells: Sequence[bool], width: int) -> str:
    """At most `width` characters: █ where all cells are set, ▒ where some are, · where none is."""
    width = max(min(width, len(cells)), 1)
    picture = ""
    for index in range(width):
        group = cells[index * len(cells) // width : (index + 1) * len(cells) // width]
        if not any(group):
            picture += "·"
        elif all(group):
            picture += "█"
        else:
            picture += "▒"
    return picture


def shades(shares: Numpy, width: int) -> str:
    """At most `width` characters for numbers from 0 (·) to 1 (█)."""
    picture = ""
    for group in np.array_split(shares, max(min(width, len(shares)), 1)):
        if not group.any():
            picture += "·"
        else:
            picture += "░▒▓█"[int(group.mean() * 3)]
    return picture


def draw_held(indices: Numpy, counts: Numpy, length: int, width: int) -> list[str]:
    """How many heads hold each token of a text, for a few groups of layers.

    `indices` has the tokens of one head after another, and `counts` how many each has, as [layers, heads].
    """
    starts = [0, *counts.sum(1).cumsum()]
    lines = []
    for layers in np.array_split(np.arange(len(counts)), min(len(counts), _MAX_ROWS)):
        holders = np.bincount(indices[starts[layers[0]] : starts[layers[-1] + 1]], minlength=length)
        label = f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
        lines.append(f"  {label:<14}{shades(holders / counts[layers].size, width - 17)}")
    return lines


def draw_budgets(counts: Numpy, length: int) -> list[str]:
    """A bar for each head's share of the text, if they differ. `counts` is [layers, heads]."""
    if not np.ptp(counts):
        return []
    down, across = ("layer", "head") if len(counts) <= counts.shape[1] else ("head", "layer")
    shares = (counts if down == "layer" else counts.T) / length
    lines = [
        f"Each head holds from {shares.min():.0%} ▁ to {shares.max():.0%} █.  {across.title()}s from left to right"
    ]
    levels = np.rint((shares - shares.min()) / np.ptp(shares) * 7).astype(int)
    return lines + [f"  {f'{down} {row}':<14}{''.join('▁▂▃▄▅▆▇█'[at] for at in own)}" for row, own in enumerate(levels)]
