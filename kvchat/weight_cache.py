"""Quantised weights on disk, a file for each matrix. Any back end can use them, and losing them only costs time."""

import logging
import re
from collections.abc import Callable

from kvchat_weights import Checkpoint

from .formats import Quantized
from .storage import cache_folder
from .tensor_file import read_tensors, write_tensors

log = logging.getLogger(__name__)

VERSION = 1  # raise it when formats.py would make other codes


class WeightCache:
    def __init__(self, checkpoint: Checkpoint, enabled: bool) -> None:
        self._checkpoint, self._enabled, self._writable, self._announced = checkpoint, enabled, True, False

    def get(self, name: str, format: str, make: Callable[[], Quantized]) -> Quantized:
        if not self._enabled:
            return make()
        identity, model = self._checkpoint.tensors.identity, re.sub(r"[^\w.-]", "", self._checkpoint.short_name)
        path = cache_folder("weights") / f"{model}-{identity[:16]}-v{VERSION}" / f"{name}.{format}.safetensors"
        labels = {"version": str(VERSION), "weights": identity, "name": path.name}
        if (found := read_tensors(path)) and labels.items() <= found[1].items():
            return Quantized(int(found[1]["inputs"]), **found[0])
        if not self._announced:
            log.warning("Quantising the weights. Later runs read the result from %s.", path.parent.parent)
            self._announced = True
        weight = make()
        try:
            if self._writable:
                write_tensors(path, weight.tensors(), labels | {"inputs": str(weight.inputs)})
        except OSError as error:
            log.warning("Cannot store the quantised weights (%s), so the next run makes them again.", error)
            self._writable = False
        return weight
