"""Lets threads take turns with a model, and keeps forked processes away from it."""

import os
import threading
from collections.abc import Callable
from typing import Any

from kvchat.core.errors import UsageError
from kvchat.system.interrupts import uninterrupted


class ModelLock:
    """Reentrant, and fair: a thread that decodes in a loop cannot starve the others.

    Ctrl-C can land between any two lines of Python, and would leave the lock held. So `__enter__` and
    `__exit__` are properties that hand `with` the methods of the underlying lock, which are C.
    """

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)
        self._next_in_line = threading.Lock()

    @property
    def is_held_here(self) -> bool:
        try:
            self._condition.notify(0)  # wakes nobody, but only the holder may call it
        except RuntimeError:
            return False
        return True

    @property
    def __enter__(self) -> Callable[[], object]:
        if os.getpid() != self._process:
            raise UsageError(
                "This engine was loaded before a fork, and its threads stayed in the parent process. "
                "Call kvchat.load() in each worker, or share one engine between threads."
            )
        if not self.is_held_here:
            with self._next_in_line, self._lock:
                pass  # the last holder cannot come back until this thread has had its chance
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[[Any, Any, Any], None]:
        return self._lock.__exit__

    def run_if_free(self, work: Callable[[], None]) -> None:
        """For finalisers, which may run in the middle of any call, and so must neither wait nor re-enter."""
        if os.getpid() != self._process or self.is_held_here:
            return
        with uninterrupted():
            if self._lock.acquire(blocking=False):
                try:
                    work()
                finally:
                    self._lock.release()
