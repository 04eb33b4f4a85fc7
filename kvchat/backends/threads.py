"""How many threads torch uses. It is a setting of the whole process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_IMPORTED_BY = os.getpid()


def set_torch_threads(count: int) -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    import torch

    if os.getpid() != _IMPORTED_BY:
        count = 1
    torch.set_num_threads(count)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    set_torch_threads(count)
    try:
        yield
    finally:
        set_torch_threads(before)


class OneTorchThread:
    """torch's threads spin after every operation, and would take the cores from other kernels."""

    def __init__(self) -> None:
        self._is_set = False

    def set_if_imported(self) -> None:
        """Only once, so that a user can choose otherwise afterwards."""
        if not self._is_set and "torch" in sys.modules:
            set_torch_threads(1)
            self._is_set = True
