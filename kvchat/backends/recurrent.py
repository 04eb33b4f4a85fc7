"""The recurrent layers in plain torch, one sequence at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.core.states import JOURNAL, StatePlace, StatePlan, StateSpan
from kvchat_weights.arrays import as_tensor
from kvchat_weights.config import ConvolutionSpec, DeltaSpec, RecurrentSpec

from .base import DeltaWeights

CHUNK = 64  # tokens of the delta rule that are solved together


class _Stream(NamedTuple):
    span: StateSpan
    inputs: Tensor  # [replayed and new tokens, input_size], with their channels convolved
    source: Tensor  # the rest of the state, after the convolution's
    target: Tensor


def _streams(plan: StatePlan, x: Tensor, taps: Tensor, spec: RecurrentSpec, place: StatePlace) -> Iterator[_Stream]:
    """Also writes the journal, and the convolution's part of the states."""
    rows = as_tensor(plan.states.rows)[:, place.state : place.state + spec.state_size]
    journal = as_tensor(plan.states.journal)[:, :, place.inputs : place.inputs + spec.input_size]
    before = spec.kernel - 1
    tails, rests = rows.tensor_split([before * spec.channels], dim=1)
    for span in plan.spans:
        new = x[span.start : span.start + span.tokens, : spec.input_size].float()
        places = (span.first + torch.arange(span.replayed + span.tokens, device=x.device)) % JOURNAL
        inputs = torch.cat((journal[span.seat, places[: span.replayed]], new))
        if span.journals:
            journal[span.seat, places[span.replayed :]] = new
        seen = torch.cat((tails[span.source].view(before, -1), inputs[:, : spec.channels]))
        if span.settled:
            tails[span.target] = seen[span.settled : span.settled + before].flatten()
        terms = (seen[age : age + len(inputs)] * tap for age, tap in enumerate(taps.view(spec.kernel, -1)))
        inputs[:, : spec.channels] = sum(terms)
        yield _Stream(span, inputs, rests[span.source], rests[span.target])


def short_convolution(plan: StatePlan, bcx: Tensor, taps: Tensor, spec: ConvolutionSpec, place: StatePlace) -> Tensor:
    b, c, x = bcx.float().chunk(3, dim=1)
    return c * torch.cat([each.inputs[each.span.replayed :] for each in _streams(plan, b * x, taps, spec, place)])


def delta_net(
    plan: StatePlan, projected: Tensor, weights: DeltaWeights[Tensor], spec: DeltaSpec, place: StatePlace, eps: float
) -> Tensor:
    results = []
    for span, inputs, source, target in _streams(plan, projected, weights.taps, spec, place):
        tokens = _by_head(inputs, weights, spec)
        state = source.view(spec.value_heads, spec.key_dim, spec.value_dim)
        outputs = []
        cuts = sorted({*range(0, len(inputs), CHUNK), span.settled, len(inputs)})
        for start, stop in pairwise(cuts):
            output, state = _delta_rule(state, *(each[:, start:stop] for each in tokens))
            outputs.append(output)
            if stop == span.settled:
                target.copy_(state.flatten())
        results.append(torch.cat(outputs, dim=1)[:, span.replayed :].transpose(0, 1))
    return gated_norm(torch.cat(results), projected[:, spec.input_size :], weights.norm, eps)


def gated_norm(heads: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(heads, weight.shape, weight, eps).flatten(1) * F.silu(gates.float())


def _by_head(inputs: Tensor, weights: DeltaWeights[Tensor], spec: DeltaSpec) -> list[Tensor]:
    """Queries, keys, values, strengths and the decays' logarithms, each as [value heads, tokens, width]."""
    key_size = spec.key_heads * spec.key_dim
    q, k, v = F.silu(inputs[:, : spec.channels]).split([key_size, key_size, spec.value_size], dim=1)
    strengths, decays = inputs[:, spec.channels :].chunk(2, dim=1)
    heads = torch.arange(spec.value_heads, device=inputs.device)
    key_heads = heads % spec.key_heads if spec.tiles_heads else heads // (spec.value_heads // spec.key_heads)

    def unit(x: Tensor) -> Tensor:
        own = torch.unflatten(x, 1, (spec.key_heads, -1))[:, key_heads]
        return own * (own.square().sum(2, keepdim=True) + 1e-6).rsqrt()

    logs = weights.rates * F.softplus(decays + weights.biases)
    parts = (unit(q) * spec.key_dim**-0.5, unit(k), v, strengths.sigmoid(), logs)
    return [part.reshape(len(inputs), spec.value_heads, -1).transpose(0, 1) for part in parts]


def _delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after them.

    Each token decays the state S, adds k u^T with u = strength * (v - S^T k), and gives S^T q. A token's u depends
    linearly on the earlier ones, so all of them solve one triangular system.
    """
    logs = log.double().cumsum(1)  # their differences would lose their digits in float32
    between = (logs - logs.mT).clamp(max=0).exp().tril().float()  # [heads, token, earlier token]
    since_start = logs.exp().float()
    system = strength * between * (k @ k.mT)
    u = torch.linalg.solve_triangular(
        system, strength * (v - since_start * (k @ state)), upper=False, unitriangular=True
    )
    outputs = since_start * (q @ state) + (between * (q @ k.mT)) @ u
    return outputs, since_start[:, -1:] * state + (k.mT * between[:, -1:]) @ u
