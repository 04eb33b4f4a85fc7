"""The states of recurrent layers: where they lie, and what a pass does with them.

A state cannot be cut back. So a pass never changes one: it reads a row, and may write another. A few tokens at a time
are not even written. Their inputs go to the seat's journal, and later passes replay those that still count.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvchat_weights import Config
from kvchat_weights.arrays import Array

EMPTY = 0  # the row of a text without tokens. It holds zeros, and is never written
MAX_REPLAYED = 12  # tokens: a step with all its guesses
JOURNAL = 2 * MAX_REPLAYED  # the tokens of a ring, so that a pass never overwrites those that it replays


class StatePlace(NamedTuple):
    """Where a layer's floats begin."""

    state: int  # in a row
    inputs: int  # in a token of the journal


def state_places(config: Config) -> tuple[dict[int, StatePlace], StatePlace]:
    """By layer; and the end of the last."""
    places = {}
    end = StatePlace(0, 0)
    for number, spec in config.recurrent_layers.items():
        places[number] = end
        end = StatePlace(end.state + spec.state_size, end.inputs + spec.input_size)
    return places, end


class States(NamedTuple):
    """float32, in the back end's library."""

    rows: Array  # [rows, the states of all layers]
    journal: Array  # [seats, JOURNAL, the inputs of all layers]. A token lies at its place in the text, modulo JOURNAL


class StateSpan(NamedTuple):
    """One sequence's part of a pass. Its stream is the tokens that are replayed, and then the new ones."""

    start: int  # among the pass's tokens
    tokens: int
    source: int = EMPTY
    seat: int = 0
    first: int = 0  # the place in the journal of the stream's first token
    replayed: int = 0
    settled: int = 0  # unless it is 0, the state after so many tokens of the stream is written
    target: int = EMPTY
    journals: bool = False  # whether the new tokens' inputs are written


class StatePlan(NamedTuple):
    states: States
    spans: list[StateSpan]

    def table(self) -> NDArray[np.int32]:
        return np.array(self.spans, dtype=np.int32)
