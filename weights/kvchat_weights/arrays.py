"""Numbers as numpy arrays or as torch tensors. The CPU path stays in numpy, since importing torch takes seconds."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Numpy: TypeAlias = NDArray[Any]
Array: TypeAlias = Union[Numpy, "Tensor"]
Either = TypeVar("Either", "Tensor", Numpy)  # for a function that gives the kind that it gets

# numpy has no bfloat16. Opaque bytes can be copied, but nothing can compute with them by mistake.
BF16 = np.dtype("V2")


def library_of(array: Array) -> Any:
    """The module numpy or torch, for code that is spelled the same in both."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def as_tensor(array: Array) -> "Tensor":
    """Shares its memory."""
    import torch

    if isinstance(array, torch.Tensor):
        return array
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_numpy(array: Array) -> Numpy:
    """Shares its memory, unless that is on another device."""
    if isinstance(array, np.ndarray):
        return array
    torch = library_of(array)
    if array.dtype == torch.bfloat16:
        return np.asarray(array.view(torch.int16).numpy(force=True)).view(BF16)
    return np.asarray(array.numpy(force=True))


def in_library_of(example: Either, array: Numpy) -> Either:
    """`array` as a tensor if `example` is one, and otherwise as it is."""
    if isinstance(example, np.ndarray):
        return array
    return as_tensor(array)


def convert(array: Numpy, dtype: DTypeLike) -> Numpy:
    """As astype(), for bfloat16 too. An array of that type is not copied."""
    if array.dtype == dtype:
        return array
    if array.dtype == BF16:
        floats = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return convert(floats, dtype)
    if dtype == BF16:
        return _round_to_bf16(array.astype(np.float32))
    with np.errstate(over="ignore"):  # it becomes infinite, as in torch
        return array.astype(dtype)


def _round_to_bf16(floats: NDArray[np.float32]) -> Numpy:
    bits = floats.view(np.uint32)
    to_nearest_even = 0x7FFF + ((bits >> 16) & 1)
    rounded = np.where(np.isnan(floats), 0x7FC0, (bits + to_nearest_even) >> 16)
    return rounded.astype(np.uint16).view(BF16)


def concatenate(arrays: list[Either], axis: int = -1) -> Either:
    joined: Either = library_of(arrays[0]).concatenate(arrays, axis=axis)
    return joined


def pad_to(rows: Either, multiple: int, value: float = 0) -> Either:
    """Lengthens the last axis."""
    missing = -rows.shape[-1] % multiple
    if not missing:
        return rows
    padding = library_of(rows).full((*rows.shape[:-1], missing), value, dtype=rows.dtype, device=rows.device)
    return concatenate([rows, padding])
