"""A whole model's quantised weights: which format each matrix gets, and making those that are not stored yet."""

import logging
import math
from contextlib import nullcontext
from typing import TYPE_CHECKING

from kvchat.backends.threads import torch_threads
from kvchat.core.formats import Q4, Q8, Q8_FINE, Format, Packed
from kvchat.system.machine import return_freed_memory
from kvchat_weights import Checkpoint, Config
from kvchat_weights.blocks import MXFP4_IN_PAIRS
from kvchat_weights.layout import expert_in
from kvchat_weights.shapes import EMBEDDING, HEAD, ROUTER, SHARED_EXPERT, loaded_shapes

from .store import WeightStore

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)
progress_log = logging.getLogger("kvchat.progress")  # its records carry `progress`: a fraction, or None at the end

# An error in a router changes which experts run. The other two are tiny.
_EXACT = tuple(f"{name}.weight" for name in (ROUTER, f"{SHARED_EXPERT}_gate", "conv1d"))
# At 4 bits they cost more accuracy than they save memory.
_SMALL = ("k_proj", "v_proj", "in_proj_a", "in_proj_b")
_OF_LAYER_INPUTS = ("per_layer_model_projection", "per_layer_input_gate", "per_layer_projection")
_EIGHT_BITS = tuple(f"{name}.weight" for name in _SMALL + _OF_LAYER_INPUTS)


def format_of(name: str, quantization: str) -> Format | None:
    """None if it stays exact."""
    if quantization not in ("q8", "q4") or name.endswith(_EXACT):
        return None
    if name in (EMBEDDING, HEAD):  # its errors go straight into the logits, and a prefill uses it for one token only
        return Q8_FINE
    if name.endswith(_EIGHT_BITS):
        return Q8
    return Q8 if quantization == "q8" else Q4


def _matrices(config: Config, quantization: str, tied: bool) -> dict[str, tuple[int, Format | None]]:
    """The number of weights in each, and its format."""
    shapes = loaded_shapes(config, tied)
    return {
        name: (math.prod(shape), format_of(name, quantization)) for name, shape in shapes.items() if len(shape) == 2
    }


def quantized_bytes(config: Config, quantization: str, has_mxfp4_experts: bool = False) -> float:
    def bytes_per_weight(name: str, format: Format | None) -> float:
        if has_mxfp4_experts and expert_in(name) is not None:
            return MXFP4_IN_PAIRS.bytes_per_weight
        return format.bytes_per_weight if format else 2

    matrices = _matrices(config, quantization, config.tied)
    return sum(size * bytes_per_weight(name, format) for name, (size, format) in matrices.items())


class QuantizedWeights:
    """Hands out each matrix once. When one is not stored, all the missing ones are made in one calibration pass."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: str,
        threads: int,
        calibration: list[int] | None = None,
    ) -> None:
        """Weights that are made with another `calibration` than the usual text's tokens are not stored."""
        self._checkpoint = checkpoint
        matrices = _matrices(checkpoint.config, quantization, checkpoint.tensors.head_is_embedding())
        unrounded = {name for name in matrices if not checkpoint.tensors.block_type(name)}
        self._formats = {name: format for name, (_, format) in matrices.items() if format and name in unrounded}
        self._sizes = {name: matrices[name][0] for name in self._formats}
        self._threads = threads
        self._calibration = calibration
        self._store = None if calibration else WeightStore(checkpoint)
        self._unstored: dict[str, Packed] = {}
        self._taken: set[str] = set()

    def take(self, name: str) -> Packed:
        while (matrix := self._unstored.pop(name, None) or self._read(name)) is None:
            with self._store.locked() if self._store else nullcontext(), torch_threads(self._threads):
                self._make_missing()
            return_freed_memory()
        if self._unstored:  # the back end has copied those that it took before
            return_freed_memory()
        self._taken.add(name)
        return matrix

    def _read(self, name: str) -> Packed | None:
        return self._store.read(name, self._formats[name]) if self._store else None

    def _make_missing(self) -> None:
        import torch

        from .calibrate import calibrate, calibration_tokens

        sizes = self._sizes
        tied = HEAD not in sizes
        missing = {name for name in sizes.keys() - self._taken - self._unstored.keys() if not self._read(name)}
        if not missing:  # another process has made them meanwhile
            return
        if self._store:
            log.warning("Quantising the weights. Later runs read the result from %s.", self._store.folder.parent)
            self._store.remove_outdated()
        total = sum(sizes.values())
        done = 0

        def observe(names: list[str], input_power: "Tensor") -> None:
            nonlocal done
            if names == [HEAD] and tied:
                names = [EMBEDDING]
            if names[0] not in sizes:  # it stays exact
                return
            progress_log.info("quantising the weights", extra={"progress": done / total})
            self._make(names, missing, input_power)
            done += sum(sizes[name] for name in names)
            if len(names) > 1:  # twice a layer
                return_freed_memory()

        try:
            if not tied:  # a table that is only looked up has no input
                observe([EMBEDDING], torch.ones(self._checkpoint.config.hidden_size))
            calibrate(self._checkpoint, self._calibration or calibration_tokens(self._checkpoint), observe)
        finally:
            progress_log.info("finished quantising", extra={"progress": None})

    def _make(self, names: list[str], missing: set[str], input_power: "Tensor") -> None:
        """These matrices read one input. They share a balance, so that the input is rounded once for each format."""
        from kvchat.core.quantized import pack

        from .encode import choose_balance, quantize

        if missing.isdisjoint(names):
            return
        read = self._checkpoint.tensors.read
        balance = choose_balance(map(read, names), input_power)
        for name in missing.intersection(names):
            matrix = pack(quantize(read(name), self._formats[name], balance))
            if not (self._store and self._store.write(name, matrix)):
                self._unstored[name] = matrix
