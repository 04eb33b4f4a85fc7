"""Keeps Ctrl-C out of bookkeeping that must not stop half way."""

# `signal` wraps this in slow conversions to enums, and the guard runs for every token.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block ends."""
    if threading.current_thread() is not threading.main_thread() or _signal.getsignal(_signal.SIGINT) is None:
        yield
        return
    held: list[int] = []
    previous = _signal.signal(_signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, previous)
        if held:
            _signal.raise_signal(_signal.SIGINT)
