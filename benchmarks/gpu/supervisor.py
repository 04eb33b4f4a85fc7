"""Measures rows in another process, so that one that fails, hangs or crashes the device costs only itself."""

import gc
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

ROW_SECONDS = 200


class Row(NamedTuple):
    labels: tuple[str, ...]
    measure: Callable[[], list[str]]  # its other cells; it must be picklable


class Failure(str):
    """Why a row has no figures."""


def _work(rows: list[Row], parent: Connection) -> None:
    try:
        for row in rows:
            parent.send(row.measure())
            gc.collect()
    except Exception as error:  # the device may be broken now, so the next row gets a new process
        traceback.print_exc()
        parent.send(Failure(f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:100]}"))


def measured(rows: list[Row], seconds: float) -> Iterator[list[str] | Failure]:
    """One result for each row, as soon as it is known."""
    deadline = time.monotonic() + seconds
    rows = list(rows)
    while rows and time.monotonic() < deadline:
        reading, writing = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(rows, writing))
        worker.start()
        writing.close()
        try:
            while rows:
                result = _receive(reading, min(ROW_SECONDS, deadline - time.monotonic()))
                del rows[0]
                yield result
                if isinstance(result, Failure):
                    break
        finally:
            worker.kill()
            worker.join()
    yield from [Failure("not run: the time was up")] * len(rows)


def _receive(reading: Connection, seconds: float) -> list[str] | Failure:
    if not reading.poll(max(seconds, 0)):
        return Failure(f"FAILED: no result within {max(seconds, 0):.0f} s")
    try:
        result: list[str] | Failure = reading.recv()
    except EOFError:
        return Failure("FAILED: its process died")
    return result
