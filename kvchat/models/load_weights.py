"""Hands a checkpoint's weights to a back end, one matrix at a time, exact or quantised."""

from collections import Counter

import numpy as np

from kvchat.backends.base import AnyCache, Backend, Matrix, Vector
from kvchat.core.formats import Format, Packed, Weight
from kvchat_weights import Checkpoint

from .assemble import Slice, assemble
from .blocks import block_format, pack_blocks
from .llama import Llama
from .panel_store import PanelStore
from .quantization.model import QuantizedWeights, format_of
from .shard import Shard, as_slice


def load_llama(
    checkpoint: Checkpoint,
    backend: Backend[Matrix, Vector, AnyCache],
    quantize: str = "none",
    shard: Shard | None = None,
    read: Counter[str] | None = None,
    calibration: list[int] | None = None,
    maps_panels: bool = False,
) -> Llama[Matrix, Vector]:
    """`read` counts the matrices' bytes. `calibration` is for a checkpoint without a tokenizer.

    `maps_panels` is for a whole model. It starts sooner, but without huge pages it decodes a little slower.
    """
    tensors = checkpoint.tensors
    is_first_rank = shard is None or shard.rank == 0
    quantized = None
    if checkpoint.is_quantized:
        quantize = "gguf"
    if quantize in ("q8", "q4"):
        threads = backend.threads * backend.ranks_on_host  # one rank quantises, while the host's others wait
        quantized = QuantizedWeights(checkpoint, quantize, threads, calibration)
    lay_out = backend.lay_out
    panels = PanelStore(checkpoint, quantize) if maps_panels and lay_out else None

    def read_weight(part: Slice) -> Weight:
        if tensors.block_type(part.weight):
            return _own_part(pack_blocks(tensors, part.weight, part.rows), part._replace(rows=range(len(part.rows))))
        if quantized and format_for(part):
            return _own_part(quantized.take(part.weight), part)
        return tensors.mapped(part.weight, as_slice(part.rows), as_slice(part.columns))

    def format_for(part: Slice) -> Format | None:
        if block_type := tensors.block_type(part.weight):
            return block_format(block_type)
        return format_of(part.weight, quantize)

    def weight(part: Slice) -> Weight:
        if panels and lay_out:
            own: Weight = panels.take(part, format_for(part), make=lambda: lay_out(read_weight(part)))
        else:
            own = read_weight(part)
        if read is not None:
            read["layers" if part.is_in_a_layer else "embeddings"] += own.nbytes
        return own

    def has_bias(part: Slice) -> bool:
        return part.bias in tensors and (is_first_rank or not part.is_summed)  # a sum over ranks adds it once

    def matrix(parts: list[Slice]) -> Matrix:
        weights = map(weight, parts)  # each is read when the back end has taken the last
        biases = [tensors.floats(part.bias, as_slice(part.rows)) for part in parts if has_bias(part)]
        bias = np.concatenate(biases) if biases else None
        experts = parts[0].experts
        return backend.pack_experts(weights, experts, bias) if experts else backend.pack_matrix(weights, bias)

    model = assemble(checkpoint, backend, matrix, shard, quantize)
    if panels:
        panels.keep()
    return model


def _own_part(matrix: Packed, part: Slice) -> Packed:
    if len(part.rows) == matrix.outputs and len(part.columns) == matrix.inputs:
        return matrix
    from kvchat.core.quantized import select  # imports torch

    return select(matrix, part.rows, part.columns)
