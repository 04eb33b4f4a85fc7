"""Where a process stands among the ranks of a split model."""

import os
from dataclasses import dataclass

from .errors import UsageError


@dataclass(frozen=True)
class Place:
    """A process among those that torchrun started, and among those on its own host."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_torchrun(cls) -> "Place":
        try:
            return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        except (KeyError, ValueError):
            raise UsageError(
                "--parallel needs ranks to split over. Start it as `torchrun --nproc-per-node 2 -m kvchat ...`."
            ) from None
