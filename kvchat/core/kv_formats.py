"""The quantised caches, in numpy or torch. Each head of each token has codes and one float32 scale.

    q8   head = scale * codes              codes: int8, from -127 to 127
    q4   head = hadamard(scale * codes)    codes: from -8 to 7; byte j has code j low, and code j + width / 2 high

The rotation spreads the few large channels of a key over all. The scale of q4 has a sign, so that the
largest number is exactly -8. Quantising what was read back gives the same codes, so copies lose nothing.
"""

import functools
import math

import numpy as np

from kvchat_weights.arrays import Array, Numpy, library_of, pad_to

QUANTIZED_CACHES = ("q8", "q4")


@functools.cache
def hadamard_matrix(size: int) -> Numpy:
    """Orthonormal and symmetric, so it is its own inverse."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return np.array(signs, dtype=np.float32) / math.sqrt(size)


def _hadamard(heads: Array) -> Array:
    """On blocks of the largest power of two that divides a head."""
    size = heads.shape[-1] & -heads.shape[-1]
    matrix = library_of(heads).asarray(hadamard_matrix(size), device=heads.device)
    return (heads.reshape(-1, size) @ matrix).reshape(heads.shape)


@np.errstate(invalid="ignore")  # a NaN lives on in the scale
def quantize_heads(heads: Array, kv_dtype: str, width_multiple: int = 1) -> tuple[Array, Array]:
    """Codes and scales. A head's codes are padded with zeros to fill a multiple of that many bytes."""
    library = library_of(heads)
    heads = library.asarray(heads, dtype=library.float32)
    if kv_dtype == "q8":
        scales = library.amax(abs(heads), axis=-1, keepdims=True) / 127
        codes = (heads / scales.clip(min=1e-30)).round()
        return pad_to(library.asarray(codes, dtype=library.int8), width_multiple), scales

    rotated = _hadamard(heads)
    highest = library.amax(rotated, axis=-1, keepdims=True)
    lowest = library.amin(rotated, axis=-1, keepdims=True)
    scales = library.where(highest > -lowest, highest, lowest) / -8
    codes = (rotated / library.where(abs(scales) > 1e-30, scales, 1)).round().clip(max=7)
    nibbles = pad_to(library.asarray(codes, dtype=library.int8), 2 * width_multiple).view(library.uint8) & 15
    half = nibbles.shape[-1] // 2
    return nibbles[..., :half] | nibbles[..., half:] << 4, scales


@np.errstate(invalid="ignore")  # a spoilt slot stays NaN
def dequantize_heads(codes: Array, scales: Array, head_dim: int | None = None) -> Array:
    """float32. Unsigned bytes are q4's. `head_dim` is needed if the codes were padded."""
    library = library_of(codes)
    if codes.dtype == library.int8:
        return codes[..., :head_dim] * scales
    # At the top of a byte a code keeps its sign, and is 16 times as large.
    signed = library.concatenate((codes << 4, codes & 0xF0), axis=-1).view(library.int8)
    return _hadamard(signed[..., :head_dim] * (scales / 16))
