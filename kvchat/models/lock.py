"""Lets threads take turns with a model, and keeps forked processes away from it."""

import os
import threading
from collections.abc import Callable

from kvchat.core.errors import UsageError


class ModelLock:
    """Reentrant, and fair: a thread that decodes in a loop cannot starve the others."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()
        self._holder: int | None = None
        self._depth = 0

    @property
    def is_held_here(self) -> bool:
        return self._holder == threading.get_ident()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                "This engine was loaded before a fork, and its threads stayed in the parent process. "
                "Call kvchat.load() in each worker, or share one engine between threads."
            )
        if self.is_held_here:
            self._lock.acquire()
        else:
            with self._next_in_line:
                self._lock.acquire()
        self._note_holder()

    def _note_holder(self) -> None:
        self._holder = threading.get_ident()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self._lock.release()

    def run_if_free(self, work: Callable[[], None]) -> None:
        """For finalisers, which may run in the middle of any call, and so must neither wait nor re-enter."""
        if os.getpid() != self._process or self._depth or not self._lock.acquire(blocking=False):
            return
        self._note_holder()
        try:
            work()
        finally:
            self.__exit__()
