"""Chooses each token's experts, and adds up their results. The host learns nothing, so a graph can hold it all."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat_weights.config import ExpertsSpec

from .overlap import wait_for_inputs
from .splits import Gpu

COLUMNS = 512  # that one program adds up


@dataclass
class Routes:
    choices: Tensor  # int32 [tokens * chosen]: an expert each
    weights: Tensor  # likewise, in float32
    experts: int

    @cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """The places of the choices in that order, and where each expert's begin."""
        ranked, order = self.choices.sort(stable=True)
        experts = torch.arange(self.experts + 1, dtype=torch.int32, device=order.device)
        return order, torch.searchsorted(ranked, experts, out_int32=True)


@triton.jit
def route_kernel(
    scores: tl.tensor, bias: tl.tensor, choices: tl.tensor, weights: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISES: tl.constexpr, SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Whatever the scores hold, NaN included, the choices are experts: the product reads them unchecked."""
    wait_for_inputs(OVERLAPS)
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    own = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf")).to(tl.float32)
    shares = tl.sigmoid(own) if SIGMOID else tl.exp(own - tl.max(own))
    if bias is not None:
        own = shares + tl.load(bias + experts, mask=experts < EXPERTS, other=0.0)
    own = tl.where(own == own, own, float("inf"))
    places = tl.full((BLOCK,), CHOSEN, tl.int32)
    for place in range(CHOSEN):
        is_free = (places == CHOSEN) & (experts < EXPERTS)
        top = tl.max(tl.where(is_free, own, -float("inf")))
        best = tl.min(tl.where(is_free & (own == top), experts, BLOCK))
        places = tl.where(experts == best, place, places)
    is_chosen = places < CHOSEN
    if RENORMALISES:
        shares /= tl.sum(tl.where(is_chosen, shares, 0.0)) + (1e-6 if SIGMOID else 0.0)
    elif not SIGMOID:
        shares /= tl.sum(shares)
    tl.store(choices + token * CHOSEN + places, experts, mask=is_chosen)
    tl.store(weights + token * CHOSEN + places, shares * scale, mask=is_chosen)


def route(gpu: Gpu, scores: Tensor, spec: ExpertsSpec, bias: Tensor | None = None) -> Routes:
    count = len(scores) * spec.chosen
    choices = scores.new_empty(count, dtype=torch.int32)
    weights = scores.new_empty(count, dtype=torch.float32)
    block = triton.next_power_of_2(spec.experts)
    route_kernel[(len(scores),)](
        scores, bias, choices, weights, spec.scale, spec.experts, spec.chosen, spec.renormalises, spec.sigmoid, block,
        num_warps=1, **gpu.overlap,
    )  # fmt: skip
    return Routes(choices, weights, spec.experts)


@triton.jit
def rows_of_tile(
    order: tl.tensor, starts: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its choices, and which of them are real. A program that is left over gets no expert."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    stops = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(stops - firsts, BLOCK_M)
    tiles_to_come = tl.cumsum(tiles) - tl.program_id(0)
    expert = tl.sum((tiles_to_come <= 0).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, firsts + (tiles - tiles_to_come) * BLOCK_M, 0))
    places = first + tl.arange(0, BLOCK_M)
    live = places < tl.sum(tl.where(experts == expert, stops, 0))
    return expert, tl.load(order + places, mask=live, other=0), live[:, None]


@triton.jit
def mix_kernel(
    results: tl.tensor, weights: tl.tensor, residual: tl.tensor,
    WIDTH: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.load(residual + token * WIDTH + columns, mask=inside)
    for place in tl.static_range(CHOSEN):
        choice = token * CHOSEN + place
        total += tl.load(weights + choice) * tl.load(results + choice * WIDTH + columns, mask=inside)
    tl.store(residual + token * WIDTH + columns, total, mask=inside)


def mix(gpu: Gpu, results: Tensor, routes: Routes, residual: Tensor) -> None:
    """Adds each token's weighted results to its residual, in place."""
    tokens, width = residual.shape
    mix_kernel[(tokens, triton.cdiv(width, COLUMNS))](
        results, routes.weights, residual, width, len(results) // tokens, COLUMNS, **gpu.overlap
    )
