"""The `torch` back end: every operation in plain torch, on any device. The others are checked against it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.core.formats import Packed, Panels, Weight
from kvchat.core.naming import naming
from kvchat.core.plan import PartialView, Plan, View
from kvchat.core.quantized import Quantized, unpack
from kvchat.core.states import StatePlace, StatePlan
from kvchat_weights.arrays import Array, as_tensor
from kvchat_weights.config import ConvolutionSpec, DeltaSpec, ExpertsSpec, Gain

from . import recurrent
from .attention import attention_in, prepare_attention
from .base import Backend, BackendOps, DeltaWeights, Forward
from .cache import CacheGroup, layer_places
from .memory import explain_out_of_memory
from .threads import set_torch_threads
from .torch_cache import DTYPES, Attend, CacheLayer, TorchCache
from .torch_weights import Linear, Part, are_alike, expert_of, join_alike, joined

log = logging.getLogger(__name__)

_SHRINK_THE_WEIGHTS = naming("Use {quantize:q8}, {quantize:q4} or a smaller model.")


ViewKey = tuple[int, int | None]  # a group's number, and a window


class Inputs(NamedTuple):
    """A plan, on the device."""

    indices: Tensor  # as Plan.indices() has them
    outputs: Tensor | None  # None: all of them
    attention: dict[ViewKey, Attend]
    recurrent: StatePlan | None = None
    state_table: Tensor | None = None  # its spans. A graph reads only these, which each step updates

    def take_pending(self, plan: Plan) -> None:
        if plan.pending is not None:
            self.indices[0, : len(plan.pending)].copy_(plan.pending)


class TorchOps(BackendOps[Tensor, Linear, Tensor]):
    def __init__(self, inputs: Inputs, caches: Sequence[TorchCache], dtype: torch.dtype) -> None:
        self.tokens, self.positions = inputs.indices[:2]
        self.slots = inputs.indices[2:].split([cache.group.slots_per_token for cache in caches])
        self.inputs = inputs
        self.caches = caches
        self.places = layer_places(caches)
        self.dtype = dtype
        self._gains: dict[Gain, Tensor] = {}  # [tokens, 1], which all layers share

    def storage(self, layer: int) -> tuple[CacheLayer, Tensor]:
        """The layer's keys and values, and the slots that this pass writes: [tokens], or [KV heads, tokens]."""
        place = self.places[layer]
        cache = self.caches[place.cache]
        slots = self.slots[place.cache]
        own = slots.split(cache.group.kv_heads)[place.layer] if cache.group.is_pool else slots[0]
        return cache.layers[place.layer], own

    def embed(self, table: Linear) -> Tensor:
        """In float32, which the residual stream keeps."""
        weight = table[0].weight
        if isinstance(weight, Quantized):
            return weight.map_planes(lambda rows: rows.index_select(0, self.tokens)).values().contiguous()
        return F.embedding(self.tokens, weight).float()

    def angles(self, frequencies: Tensor, amplitude: float) -> Tensor:
        angles = self.positions[:, None] * frequencies
        if amplitude == 1:
            return torch.cat((angles.cos(), angles.sin()), dim=-1)
        return torch.cat((angles.cos() * torch.where(frequencies == 0, 1, amplitude), angles.sin() * amplitude), dim=-1)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps).to(self.dtype)

    def add_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> Tensor:
        return residual + F.rms_norm(x.float(), weight.shape, weight, eps)

    def scale(self, x: Tensor, gain: Gain) -> Tensor:
        if not gain.growth:
            return x * gain.factor
        if gain not in self._gains:
            periods = self.positions[:, None] // gain.period
            self._gains[gain] = gain.factor * (1 + gain.growth * periods.log1p())
        return (x * self._gains[gain]).to(x.dtype)

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return limit * (x.float() / limit).tanh()

    def linear(self, x: Tensor, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        products = [self.multiply(x, part) for part in matrix]
        product = torch.cat(products, dim=1) if len(products) > 1 else products[0]
        return product if residual is None else residual + product

    def multiply(self, x: Tensor, part: Part) -> Tensor:
        weight = part.weight.values(x.dtype) if isinstance(part.weight, Quantized) else part.weight
        return F.linear(x, weight, part.bias)

    def gated_linear(self, x: Tensor, matrix: Linear, activation: str = "silu") -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") if activation == "gelu" else F.silu(gate)) * up

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return (x * gates.float().sigmoid()).to(self.dtype)

    def experts(
        self,
        x: Tensor,
        router: Linear,
        gate_up: Linear,
        down: Linear,
        spec: ExpertsSpec,
        residual: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        choices, weights = _route(self.linear(x, router).float(), bias, spec)
        total = residual.clone()
        for expert in choices.unique().tolist():
            tokens, places = (choices == expert).nonzero(as_tuple=True)
            result = self.expert(x[tokens], gate_up, down, expert, spec)
            total.index_add_(0, tokens, result * weights[tokens, places, None])
        return total

    def expert(self, x: Tensor, gate_up: Linear, down: Linear, expert: int, spec: ExpertsSpec) -> Tensor:
        inner = self.gated_linear(x, expert_of(gate_up, expert, spec.experts, spec.size), spec.activation)
        return self.linear(inner, expert_of(down, expert, spec.experts, x.shape[1]))

    def short_convolution(self, bcx: Tensor, taps: Tensor, spec: ConvolutionSpec, place: StatePlace) -> Tensor:
        assert self.inputs.recurrent
        return recurrent.short_convolution(self.inputs.recurrent, bcx, taps, spec, place).to(self.dtype)

    def delta_net(
        self, projected: Tensor, weights: DeltaWeights[Tensor], spec: DeltaSpec, place: StatePlace, eps: float
    ) -> Tensor:
        assert self.inputs.recurrent
        return recurrent.delta_net(self.inputs.recurrent, projected, weights, spec, place, eps).to(self.dtype)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        cache, slots = self.storage(layer)
        kv_heads = cache.group.kv_heads
        dim = cache.group.head_dim
        q, k, v = torch.unflatten(qkv.float(), 1, (-1, dim)).tensor_split((-2 * kv_heads, -kv_heads), dim=1)
        if norms:
            q = F.rms_norm(q, (dim,), norms[0], eps)
            k = F.rms_norm(k, (dim,), norms[1], eps)
        if angles is not None:
            q = _rotate(q, angles)
            k = _rotate(k, angles)
        pairs = torch.stack((k, v))
        if cache.group.is_pool:
            slots, pairs = slots.T, pairs[:, :, :, None]
        cache.put(slots, pairs)
        return q.flatten(1).to(self.dtype).contiguous()

    def attend(self, q: Tensor, layer: int) -> Tensor:
        place = self.places[layer]
        cache, _ = self.storage(layer)
        heads = torch.unflatten(q, 1, (-1, cache.group.head_dim))
        return self.inputs.attention[place.cache, place.window](heads, cache).flatten(1)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x if self.inputs.outputs is None else x.index_select(0, self.inputs.outputs)

    attend_partly = attend  # for a PartialView, the prepared attention already adds the log-sum-exp

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)


def _route(scores: Tensor, bias: Tensor | None, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    shares = scores.sigmoid() if spec.sigmoid else scores.softmax(1)
    choices = (scores if bias is None else shares + bias).topk(spec.chosen).indices
    weights = shares.gather(1, choices)
    if spec.renormalises:
        weights /= weights.sum(1, keepdim=True) + 1e-6 * spec.sigmoid
    return choices, weights * spec.scale


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class TorchBackend(Backend[Linear, Tensor, TorchCache]):
    """Computes in float32 on a CPU, where 16-bit products are several times slower."""

    name = "torch"

    def __init__(self, device: torch.device, threads: int, precision: str = "f32", compile_flex: bool = False) -> None:
        self.device = device
        self.precision = precision
        self.dtype = DTYPES[precision]
        self.compile_flex = compile_flex
        self.has_lazy_memory = device.type == "cpu"
        self.kv_dtype = "f16" if device.type == "cpu" else precision
        # On a CPU, expanding quantised weights for every product would take longer than the product.
        self.expands_weights = device.type == "cpu"
        self.threads = threads
        set_torch_threads(threads)
        if torch.get_num_threads() < threads and device.type == "cpu":
            log.warning("In a forked process torch runs on one thread. Start workers with 'spawn' to give it more.")

    def describe(self) -> str:
        return f"plain torch on {self.device}, in {self.precision}"

    def pack_matrix(self, parts: Iterable[Weight], bias: Array | None) -> Linear:
        with explain_out_of_memory("the weights", _SHRINK_THE_WEIGHTS):
            weights = [weight.to(self.device) for weight in join_alike([self._unpack(part) for part in parts])]
            unbiased = tuple(Part(weight, None) for weight in weights)
            if bias is None:
                return unbiased
            outputs = [part.outputs for part in unbiased]
            return tuple(map(Part, weights, as_tensor(bias).to(self.device, self.dtype).split(outputs)))

    def pack_experts(self, parts: Iterable[Weight], experts: int) -> Linear:
        """All in one Part if they are alike, and otherwise a Part for each projection."""
        with explain_out_of_memory("the weights", _SHRINK_THE_WEIGHTS):
            weights = [self._unpack(part) for part in parts]
            size = len(weights) if all(are_alike(weights[0], each) for each in weights) else experts
            stacks = (joined(weights[start : start + size]) for start in range(0, len(weights), size))
            return tuple(Part(each.to(self.device), None) for each in stacks)

    def _unpack(self, weight: Weight) -> Tensor | Quantized:
        assert not isinstance(weight, Panels), "only a back end with lay_out() gets these"
        if not isinstance(weight, Packed):
            return as_tensor(weight).to(self.device).to(self.dtype, copy=True)  # never the checkpoint's mapped file
        return unpack(weight).values(self.dtype) if self.expands_weights else unpack(weight)

    def pack_vector(self, values: Array) -> Tensor:
        return as_tensor(values).to(self.device)

    def allocate(self, group: CacheGroup, slots: int) -> TorchCache:
        with explain_out_of_memory(f"a cache of {slots} tokens"):
            return TorchCache(group, slots, self.device)

    def zeros(self, *shape: int) -> Tensor:
        if self.device.type == "cpu":
            return as_tensor(super().zeros(*shape))
        with explain_out_of_memory("the recurrent states"):
            return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def capture(self, forward: Forward[Linear, Tensor], caches: Sequence[TorchCache]) -> Callable[[Plan], Tensor]:
        def run(plan: Plan) -> Tensor:
            with explain_out_of_memory(f"a pass of {len(plan.tokens)} tokens"):
                return forward(self.ops(self.inputs(plan, caches), caches)).float()

        return run

    def inputs(self, plan: Plan, caches: Sequence[TorchCache]) -> Inputs:
        device = self.device
        attention = {
            (number, window): attention_in(group, window, partial(self.attention, cache=cache))
            for number, (group, cache) in enumerate(zip(plan.groups, caches, strict=True))
            for window in group.views
        }
        outputs = torch.tensor(plan.outputs, dtype=torch.int64, device=device)
        table = as_tensor(plan.recurrent.table()).to(device) if plan.recurrent else None
        inputs = Inputs(as_tensor(plan.indices()).to(device), outputs, attention, plan.recurrent, table)
        inputs.take_pending(plan)
        return inputs

    def ops(self, inputs: Inputs, caches: Sequence[TorchCache]) -> TorchOps:
        return TorchOps(inputs, caches, self.dtype)

    def attention(self, view: View | PartialView, cache: TorchCache) -> Attend:
        return prepare_attention(view, self.device, self.compile_flex)

    def bytes_per_weight(self, stored: float) -> float:
        is_quantized = stored < 2
        return stored if is_quantized and not self.expands_weights else self.dtype.itemsize

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return super().free_memory()
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused
