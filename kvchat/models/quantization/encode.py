"""Chooses a matrix's balance, scales and codes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from kvchat.backends.threads import torch_threads
from kvchat.core.formats import Q8_OFFSET, RUN, Format
from kvchat.core.quantized import Quantized, rotate, run_halves, stack
from kvchat_weights.arrays import pad_to

_PIECE = 1 << 18  # weights at a time, so that the search runs in the processor's cache
_MAX_NORM = 179  # rounding 16 codes can add 2, which makes the 181 of formats.py
_SMALLEST_SCALE = 2**-24  # of float16
_Q4_SPANS = (14.2, 14.6, 15.0, 15.4, 15.8, 16.3)  # how many steps may lie between a group's extremes

Result = TypeVar("Result")


def _map_pieces(function: Callable[[Tensor], Result], weight: Tensor) -> list[Result]:
    """Each thread takes whole pieces. torch's own threads sync after every operation, so a busy core stalls all."""
    pieces = weight.split(max(_PIECE // weight.shape[1], 1))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, torch_threads(1):
        return list(pool.map(lambda rows: function(rows.float()), pieces))


def choose_balance(weights: Iterable[Tensor], input_power: Tensor) -> Tensor:
    """Makes each column as large in these matrices as in the input that they share, whose mean square is given."""
    weight_power = torch.zeros_like(input_power)
    for weight in weights:
        for power in _map_pieces(lambda rows: rows.square().nan_to_num_(0, 0).sum(0), weight):
            weight_power += power
    exponents = (_damped(weight_power).log2() - _damped(input_power).log2()) / 4
    exponents = (exponents - exponents.median()).nan_to_num(0).clamp(-8, 8)
    # A coarse grid, so that the last bits of a sum, which vary with the processor, seldom change a code.
    balance = torch.exp2((exponents * 8).round() / 8)
    return pad_to(balance, RUN, value=1)


def _damped(power: Tensor) -> Tensor:
    """An input that the calibration text left silent must still keep its weights."""
    typical = power[power > 0].nanmedian()
    return power + 0.05 * typical


def quantize(weight: Tensor, format: Format, balance: Tensor | None = None) -> Quantized:
    encode = _encode_q8 if format.bits == 8 else _encode_q4

    def quantize_piece(rows: Tensor) -> Quantized:
        levels = pad_to(rows, RUN)
        if balance is not None:
            levels = rotate(levels / balance)
        groups = pad_to(levels, format.group).reshape(-1, format.group)
        codes, *by_group = (plane.view(len(rows), -1) for plane in encode(groups))
        own_codes = codes[:, : levels.shape[1] * format.bits // 8]
        return Quantized(format, weight.shape[1], own_codes, *by_group)

    return replace(stack(_map_pieces(quantize_piece, weight)), balance=balance)


def _encode_q8(groups: Tensor) -> tuple[Tensor, ...]:
    """The smallest scale that keeps both the codes and their norms within their limits."""
    squared_norms = run_halves(groups.square()).sum(2).sum(3).flatten(1)
    needed = torch.maximum(groups.abs().amax(1) / 127, squared_norms.amax(1).sqrt() / _MAX_NORM)
    scales = (needed * (1 + 2**-10) + _SMALLEST_SCALE).half()  # so that float16 never rounds it down
    codes = (groups / scales[:, None].float()).nan_to_num_(0).round_().add_(Q8_OFFSET)
    return codes.to(torch.uint8), scales


def _encode_q4(groups: Tensor) -> tuple[Tensor, ...]:
    columns = groups.T.contiguous()  # a group in each column, which torch sums far faster
    scales, zeros = _search_q4(columns)
    scales = scales.clamp(min=_SMALLEST_SCALE).half()
    zeros = (zeros * 16).nan_to_num(0).round().clamp(0, 255)
    codes = _nearest_q4(groups, scales[:, None].float(), zeros[:, None] / 16).nan_to_num_(0).to(torch.uint8)
    low, high = codes.view(-1, RUN).chunk(2, dim=1)
    return low | high << 4, scales, zeros.to(torch.uint8)


def _nearest_q4(values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (values * scales.reciprocal()).add_(zeros).round_().clamp_(0, 15)


def _search_q4(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Tries several spans for each group, refits each by least squares, and keeps the best scale and zero."""
    low = columns.amin(0).clamp(max=0)
    high = columns.amax(0).clamp(min=0)
    width = (high - low).clamp(min=1e-12)
    mean = columns.mean(0)
    centred = columns - mean

    # A group on one side of 0 may need a zero that the format cannot hold. It keeps this plain range.
    best_scales = width / 15
    best_zeros = -low / best_scales
    best_explained = torch.zeros_like(mean)
    for span in _Q4_SPANS:
        step = width / span
        codes = _nearest_q4(columns, step, 7.5 - (high + low) / 2 / step)
        code_mean = codes.mean(0)
        codes -= code_mean
        covariance = (codes * centred).sum(0)
        scales = covariance / codes.square_().sum(0)
        zeros = code_mean - mean / scales
        explained = covariance * scales
        better = (explained > best_explained) & (zeros >= 0) & (zeros < 16)
        best_explained = torch.where(better, explained, best_explained)
        best_scales = torch.where(better, scales, best_scales)
        best_zeros = torch.where(better, zeros, best_zeros)
    return best_scales, best_zeros
