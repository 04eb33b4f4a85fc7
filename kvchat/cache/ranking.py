"""From scores to survivors: who competes with whom for the rows that stay."""

import numpy as np

from kvchat_weights.arrays import Numpy

# A row's worth is its score, or one of these.
MAX_SCORE = 1e300
RECENT = 1e301
PROTECTED = np.inf
OUT_OF_REACH = -np.inf


def best_rows(worth: Numpy, indices: Numpy, pools: Numpy, shares: Numpy, count: int) -> Numpy:
    """Flags the `count` rows that stay. Of equal worth, the oldest goes.

    Rows compete within pools of so many consecutive rows, and the pools get their shares of `count`. What one cannot
    use goes to the others.
    """
    demand = np.empty(len(worth))  # how large the whole budget must be for the row to stay
    for stop, size, share in zip(pools.cumsum(), pools, shares):
        own = slice(stop - size, stop)
        worst_first = np.lexsort((indices[own], worth[own]))
        demand[own][worst_first] = (np.arange(size, 0, -1) - 0.5) / share
    demand[worth == RECENT] -= demand.max()
    demand[worth == PROTECTED] = -np.inf
    demand[worth == OUT_OF_REACH] = np.inf
    stays = np.zeros(len(worth), dtype=np.bool_)
    stays[np.argsort(demand, kind="stable")[:count]] = True
    return stays
