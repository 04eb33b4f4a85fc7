"""How many threads torch uses. It is a setting of the whole process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_IMPORTED_BY = os.getpid()


def set_torch_threads(count: int) -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    if os.getpid() != _IMPORTED_BY:
        count = 1
    torch.set_num_threads(count)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    set_torch_threads(count)
    try:
        yield
    finally:
        set_torch_threads(before)
