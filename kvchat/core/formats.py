"""The one definition of each quantised format. Every back end computes with these very codes.

A row is padded with zeros to whole runs of 32 inputs. A group of runs shares a float16 scale; the
last group may be short.

    8 bits   level = scale * (code - 128)         code: uint8, from 1 to 255
    4 bits   level = scale * (code - zero / 16)   zero: uint8, one for each group

With 4 bits, byte j of a run holds code j in its low half and code j + 16 in its high half.

Without a balance, the levels are the weights. With one, weights = rotate(levels) * balance, so that
x @ weights.T = rotate(x * balance) @ levels.T. Both sides of that product have few outliers.

With 8 bits, the signed codes of each half of a run (see `run_halves` in quantized.py) have a norm of at most 181.
x86 kernels without VNNI sum a half's products in 16 bits, and by Cauchy-Schwarz they then fit.

GGUF's blocks have the coding "linear" or that of a codebook, no balance and no such limit. kvchat_weights/blocks.py
says what their codes and factors mean. A run takes as many words of four bytes as a code has bits:

- First come the low bits, four of them or with under 4 bits two, in as many words. Codes 4w to 4w + 3 have a byte each
  of word w % 4 or w % 2, above the codes that came earlier. With four bits, that is as above.
- The remaining bits follow: code i has them in byte i % 4 of a word, above those of code i - 4.
- With a grid, the first words hold the low byte of each point instead, and the remaining bit is the sign.

With under 4 bits a step takes only the low half of its byte, except in Q3_K. The high half is the offset's step, or the
high bits of those weights' points. On a grid, n stands for the step 2n + 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kvchat_weights.arrays import Array, Numpy, pad_to
from kvchat_weights.codebooks import Codebook, codebook

QUANTIZATION_VERSION = 2  # raise it whenever a checkpoint would get other codes; what was derived is then made again
RUN = 32
Q8_OFFSET = 128
PANEL = 16


@dataclass(frozen=True)
class Format:
    bits: int
    group: int  # inputs that share a scale: 32, 64, 128 or 256
    coding: str = "q"  # kvchat's own, "linear", or the name of a codebook

    @property
    def is_blocks(self) -> bool:
        return self.coding != "q"

    @property
    def codebook(self) -> Codebook | None:
        return codebook(self.coding)

    @property
    def has_grid(self) -> bool:
        return self.codebook is not None and self.codebook.grid is not None

    @property
    def has_short_steps(self) -> bool:
        """Whether a step takes half of its byte."""
        return self.has_grid or self.bits == 2

    @property
    def low_bits(self) -> int:
        """How many of a run's words come before those with the remaining bits."""
        return self.bits - 1 if self.has_grid else 4 if self.bits >= 4 else 2

    @property
    def step_width(self) -> int:
        """How many inputs share a step."""
        return RUN // 2 if self.bits in (2, 3, 6) and not self.coding.endswith("xxs") else RUN

    @property
    def name(self) -> str:
        return self.coding if self.codebook else f"{self.coding}{self.bits}"

    @property
    def bytes_per_weight(self) -> float:
        """With the group's scale and zero. It holds only for kvchat's own formats."""
        group_bytes = 3 if self.bits == 4 else 2
        return self.bits / 8 + group_bytes / self.group


Q8 = Format(bits=8, group=256)
Q8_FINE = Format(bits=8, group=64)
Q4 = Format(bits=4, group=32)


@dataclass(frozen=True)
class Packed:
    """A quantised matrix in panels of 16 outputs: as it is stored, and as the native kernels read it."""

    format: Format
    outputs: int
    inputs: int
    planes: Mapping[str, Array]  # those of Quantized, as bytes: [panels, elements of a row * PANEL * element size]
    balance: Numpy | None

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())


@dataclass(frozen=True)
class Panels:
    """A matrix that the native kernels read where it lies."""

    format: Format | None  # None: exact
    outputs: int
    inputs: int
    planes: dict[str, Numpy]  # exact `values`, [panels, inputs * PANEL]; or those of Packed, and its `balance`

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())


def panel_element(plane: str) -> str:
    """The unit in which a panel interleaves its outputs. A dot-product instruction takes four bytes of codes."""
    return {"codes": "int32", "scales": "int16", "offsets": "int16"}.get(plane, "uint8")


def into_panels(plane: str, rows: Numpy) -> Numpy:
    """Rearranges a plane that has a row for each output into bytes that have a row for each panel."""
    elements = np.ascontiguousarray(rows).view(panel_element(plane))
    padded = pad_to(elements.T, PANEL).T
    panels = padded.reshape(-1, PANEL, padded.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)


Weight: TypeAlias = Array | Packed | Panels  # an array is exact, and [outputs, inputs]
