"""The command line under torchrun."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from kvchat import internals
from kvchat.core.place import Place

from .output import label_notices, notice


@contextmanager
def among_ranks(arguments: list[str]) -> Iterator[None]:
    """Joins the other ranks before anything can go wrong: one that left earlier would be waited for."""
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "LOCAL_WORLD_SIZE" not in os.environ or not any(each.partition("=")[0] == "--parallel" for each in flags):
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") == "1":
            notice("Without --parallel, each rank runs the whole command by itself.")
        yield
        return
    place = Place.from_torchrun()
    if place.rank:
        label_notices(f"[rank {place.rank}] ")
        if place.rank == place.local_rank:  # rank 0 gets Ctrl-C too, and needs this one in order to save
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    with internals.joined():
        yield
