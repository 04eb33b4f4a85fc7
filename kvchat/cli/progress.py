"""One passing line on stderr, for waits that turn out to be long."""

import itertools
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

from .output import can_redraw, passing_line

if TYPE_CHECKING:
    from kvchat import Engine

Result = TypeVar("Result")

PATIENCE_S = 0.5
INTERVAL_S = 0.15
BAR_WIDTH = 20


def _bar(fraction: float) -> str:
    filled = int(BAR_WIDTH * fraction)
    return "━" * filled + "┄" * (BAR_WIDTH - filled)


class _LoadingStatus(logging.Handler):
    """What the library last logged of its progress; empty when there is nothing to show."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        fraction = getattr(record, "progress", None)
        self.text = "" if fraction is None else f"{record.getMessage()} {_bar(fraction)} {fraction:.0%}"


loading_status = _LoadingStatus()


def with_loading_progress(load: Callable[[], "Engine"]) -> "Engine":
    progress_log = logging.getLogger("kvchat.progress")
    progress_log.setLevel(logging.INFO)
    progress_log.addHandler(loading_status)
    if threading.current_thread() is not threading.main_thread():  # the chat's prompt has the terminal, and shows it
        return load()
    with activity(lambda: loading_status.text):
        return load()


@contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    """Leaves the terminal alone for as long as the description is empty."""
    if not can_redraw(sys.stderr):
        yield
        return
    ended = threading.Event()

    def animate() -> None:
        frames = itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
        show = None
        with ExitStack() as stack:
            while not ended.wait(INTERVAL_S):
                if text := describe():
                    show = show or stack.enter_context(passing_line())
                    show(f"{next(frames)} {text}")

    thread = threading.Timer(PATIENCE_S, animate)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.cancel()
        thread.join()


def with_prefill_progress(engine: "Engine", results: Iterator[Result]) -> Iterator[Result]:
    """While the engine works towards the first."""
    with activity(lambda: describe_reading(engine)):
        first = list(itertools.islice(results, 1))
    yield from first
    yield from results


def describe_reading(engine: "Engine") -> str:
    if (progress := engine.progress) is None:
        return ""
    read, total, seconds_left = progress
    left = "" if seconds_left is None else f", {_duration(seconds_left)} left"
    doing = "compressing" if engine.strategy.compresses else "reading"
    return f"{doing} {_bar(read / total)} {read:,}/{total:,} tokens{left}"


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{round(seconds / 60)} min"
