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


def draw_held(indices: Numpy, length: int, width: int) -> list[str]:
    """How many heads hold each token of a text, for a few groups of layers. `indices` is [layers, heads, slots]."""
    lines = []
    for layers in np.array_split(np.arange(len(indices)), min(len(indices), _MAX_ROWS)):
        holders = np.bincount(indices[layers].ravel(), minlength=length)
        label = f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
        lines.append(f"  {label:<14}{shades(holders / (len(layers) * indices.shape[1]), width - 17)}")
    return lines
