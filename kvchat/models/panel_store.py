"""All of a model's matrices in one file, as the native kernels read them. Losing it only costs time.

Mapping such a file is all but free, whereas filling as much fresh memory can take most of a start.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvchat.core.budgets import budget
from kvchat.core.formats import QUANTIZATION_VERSION, Format, Panels
from kvchat.system.storage import cache_entries, cache_folder, delete_oldest, remove_temporaries
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat_weights import Checkpoint
from kvchat_weights.arrays import Numpy

from .assemble import Slice
from .identity import label_of, place_of

progress_log = logging.getLogger("kvchat.progress")

VERSION = 1
BUDGET_VARIABLE = "KVCHAT_PACKED_BUDGET_MB"
DEFAULT_BUDGET_MB = 8000
MIN_BYTES = 50e6  # a smaller model is packed in no time
DISK_SHARE = 0.25  # the most that one file may take of the free space


def stored_panels(checkpoint: Checkpoint) -> list[Path]:
    """Its files of panels, under whatever name it was opened when they were made."""
    place = place_of(checkpoint.tensors)
    return [path for path in cache_entries("packed") if path.stem.endswith(place)]


class PanelStore:
    def __init__(self, checkpoint: Checkpoint, quantize: str) -> None:
        self._tensors = checkpoint.tensors
        # The name depends on the checkpoint's paths and not its content, so that new weights replace the old.
        name = f"{label_of(checkpoint)}-{quantize}-{place_of(checkpoint.tensors)}.safetensors"
        self._path = cache_folder("packed") / name
        self._labels = {
            "version": str(VERSION),
            "weights": checkpoint.tensors.stamp,
            "arrangement": checkpoint.tensors.arrangement,
            "quantisation": f"{quantize} version {QUANTIZATION_VERSION}",
        }
        self._budget = budget(BUDGET_VARIABLE, DEFAULT_BUDGET_MB)
        with suppress(OSError):
            delete_oldest(cache_entries("packed"), down_to=self._budget)  # it may have been lowered
        self._planes = self._read() if self._budget else {}  # by matrix
        self._has_new = False

    def _read(self) -> dict[str, dict[str, Numpy]]:
        tensors, labels = read_tensors(self._path) or ({}, {})
        if {"arrangement": ""} | labels != self._labels:  # older files do not say
            return {}
        with suppress(OSError):
            os.utime(self._path)  # the least recently used goes first
        planes: dict[str, dict[str, Numpy]] = {}
        for name, tensor in tensors.items():
            matrix, _, plane = name.rpartition(".")
            planes.setdefault(matrix, {})[plane] = tensor
        return planes

    def take(self, part: Slice, format: Format | None, make: Callable[[], Panels]) -> Panels:
        """`part` is a whole matrix."""
        if part.name not in self._planes:
            self._planes[part.name] = make().planes
            self._has_new = True
        return Panels(format, len(part.rows), len(part.columns), self._planes[part.name])

    def keep(self) -> None:
        """Stores all that was taken, if there is room. If not, the next start packs it again."""
        tensors = {f"{matrix}.{plane}": each for matrix, own in self._planes.items() for plane, each in own.items()}
        size = sum(tensor.nbytes for tensor in tensors.values())
        if not self._has_new or not MIN_BYTES <= size <= self._budget:
            return
        progress_log.info("storing the packed weights", extra={"progress": 0})
        try:
            with suppress(OSError):
                self._write(tensors, size)
        finally:
            progress_log.info("finished storing", extra={"progress": None})

    def _write(self, tensors: dict[str, Numpy], size: int) -> None:
        if self._tensors.current_stamp() != self._tensors.stamp:  # they changed while they were read
            return
        folder = self._path.parent
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_temporaries(folder)
        self._path.unlink(missing_ok=True)
        if size <= DISK_SHARE * shutil.disk_usage(folder).free:
            delete_oldest(cache_entries("packed"), down_to=self._budget - size)
            write_tensors(self._path, tensors, self._labels)
