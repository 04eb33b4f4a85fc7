"""Ctrl-C and the signals that end a process: when they may land, and that each lands once."""

# `signal` wraps this in slow conversions to enums, and the guard runs for every token.
import _signal  # type: ignore[import-not-found]
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

CLEAN_UP_S = 3  # for this long after an interrupt, further ones are ignored, so that its clean-up can finish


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


class Interrupts:
    """A command's signals. Each raises KeyboardInterrupt, but not into the clean-up after the one before."""

    def __init__(self) -> None:
        self.ending: list[int] = []  # the signals that have asked the process to end
        self._ctrl_c_ends = False
        self._ignores_ctrl_c = False
        self._is_forbidden = False
        self._raised_at = -math.inf
        self._diverted_to: Callable[[], None] | None = None

    @property
    def was_just_raised(self) -> bool:
        return time.monotonic() < self._raised_at + CLEAN_UP_S

    def allow(self) -> None:
        self._is_forbidden = False
        self._raised_at = -math.inf

    def forbid(self) -> None:
        self._is_forbidden = True

    def take_over_ctrl_c(self) -> None:
        """Installs the handler for the rest of the process."""
        # A shell starts a background job with Ctrl-C ignored, and it should stay so.
        self._ignores_ctrl_c = signal.signal(signal.SIGINT, self._interrupt) == signal.SIG_IGN

    def _interrupt(self, number: int, frame: object) -> None:
        if self._ctrl_c_ends:
            self.ending.append(number)
        if self._ignores_ctrl_c and not self.ending:
            return
        if self._diverted_to:
            self._diverted_to()
        elif not self._is_forbidden and not self.was_just_raised:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt

    @contextmanager
    def diverted_to(self, callback: Callable[[], None]) -> Iterator[None]:
        """Signals call `callback` instead of raising, since a KeyboardInterrupt would break an event loop."""
        self._diverted_to = callback
        try:
            yield
        finally:
            self._diverted_to = None

    @contextmanager
    def ending_gently(self, on_ctrl_c: bool) -> Iterator[None]:
        """A closed window or `kill` stops the work as Ctrl-C does, which leaves all in a state to be saved."""

        def end(number: int, frame: object) -> None:
            self.ending.append(number)
            if len(self.ending) == 1:
                self._raised_at = -math.inf
                signal.raise_signal(signal.SIGINT)  # which uninterrupted() can hold back

        self.ending = []
        self._ctrl_c_ends = on_ctrl_c
        with ExitStack() as stack:
            for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, end))
            yield


interrupts = Interrupts()
