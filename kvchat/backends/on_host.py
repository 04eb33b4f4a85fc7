"""Passes whose attention runs a plugin's code: a RowFormat, or a SelectiveView. They work on any back end, slowly.

The back end computes all else. It stores the new rows in a small cache of its own, from which the host copies them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from kvchat.core.errors import blaming
from kvchat.core.plan import Candidates, GroupPlan, PartialView, Plan, SelectiveView, View
from kvchat_weights.arrays import Array, as_numpy, as_tensor

from .attention import as_all_tokens, attention_in, observe, prepare_attention, softmax_with
from .base import AnyBackend, BackendOps, Forward
from .cache import Cache, CacheGroup, layer_places
from .torch_cache import Attend, CacheLayer


class AttentionOnHost:
    def __init__(self, backend: AnyBackend, forward: Forward[Any, Any], caches: Sequence[Cache]) -> None:
        self._backend = backend
        self._forward = forward
        self._caches = caches
        self._places = layer_places(caches)
        self._make_room_for(backend.chunk)

    def _make_room_for(self, tokens: int) -> None:
        groups = [replace(cache.group, row_format=None, is_pool=False) for cache in self._caches]
        self._new_rows = [self._backend.allocate(group, tokens) for group in groups]
        self._run = self._backend.capture(lambda ops: self._forward(cast(Any, _Ops(ops, self))), self._new_rows)

    def __call__(self, plan: Plan) -> Array:
        slots = list(range(len(plan.tokens)))
        if len(slots) > self._new_rows[0].slots:
            self._make_room_for(len(slots))
        self._plan = plan
        self._attention = [{window: attention_in(own, window, _prepare) for window in own.views} for own in plan.groups]
        unread = [GroupPlan(slots, dict.fromkeys(group.views, PartialView([]))) for group in plan.groups]
        return self._run(replace(plan, groups=unread))

    def attend(self, number: int, sinks: Tensor | None, q: Tensor) -> Tensor:
        group, layer, window = self._places[number]
        cache = self._caches[group]
        slots = np.asarray(self._plan.groups[group].slots)
        rows = as_numpy(self._new_rows[group].fetch(0, len(q), slice(layer, layer + 1)))
        if cache.group.is_pool:
            slots = slots[layer].T.ravel()
            rows = rows.swapaxes(2, 3).reshape(len(slots), 1, 2, 1, -1)
        cache.put(slots, rows, _Layer(cache, cache.group, layer).within_slot)
        sinks = None if sinks is None else sinks.expand(len(q), -1)
        observe(self._plan.groups[group], window, *self._operands(number, q), sinks)
        return self._read(number, sinks, q)

    def attend_outputs(self, number: int, q: Tensor) -> Tensor:
        outputs = torch.tensor(self._plan.outputs, dtype=torch.int64, device=q.device)
        return as_all_tokens(partial(self._read, number, None), q, outputs, len(self._plan.tokens))

    def _operands(self, number: int, q: Tensor) -> tuple[Tensor, CacheLayer]:
        group, layer, _ = self._places[number]
        cache = self._caches[group]
        heads = torch.unflatten(q.float().cpu(), 1, (-1, cache.group.head_dim))
        return heads, cast(CacheLayer, _Layer(cache, cache.group, layer))

    def _read(self, number: int, sinks: Tensor | None, q: Tensor) -> Tensor:
        group, _, window = self._places[number]
        return self._attention[group][window](*self._operands(number, q), sinks).flatten(1).to(q)


@dataclass
class _Ops:
    ops: BackendOps[Any, Any, Any]
    host: AttentionOnHost

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def attend(self, q: Any, layer: int, sinks: Any = None) -> Any:
        return self._call(partial(self.host.attend, layer, None if sinks is None else torch.tensor(sinks.tolist())), q)

    def attend_outputs(self, q: Any, layer: int) -> Any:
        return self._call(partial(self.host.attend_outputs, layer), q)

    def _call(self, function: Callable[[Tensor], Tensor], q: Any) -> Any:
        return self.ops.call(function, q, q.shape[1] if isinstance(q, Tensor) else q.width)


class _Layer(NamedTuple):
    """What attention needs of a CacheLayer, from any cache."""

    cache: Cache
    group: CacheGroup
    layer: int

    @property
    def within_slot(self) -> slice:
        return slice(None) if self.group.is_pool else slice(self.layer, self.layer + 1)

    def take(self, slots: slice | Tensor) -> Tensor:
        numbers = np.arange(slots.start, slots.stop) if isinstance(slots, slice) else slots.numpy()
        return as_tensor(self.cache.take(numbers, self.within_slot))[:, 0].movedim(1, 0).float().cpu()


def _prepare(view: View | PartialView) -> Attend:
    if isinstance(view, SelectiveView):
        return partial(_attend_selectively, view)
    return prepare_attention(view, torch.device("cpu"), compile_flex=False)


def _attend_selectively(view: SelectiveView, q: Tensor, kv: CacheLayer, sinks: Tensor | None) -> Tensor:
    number = list(kv.group.layers)[kv.layer]
    queries = iter(torch.unflatten(q, 1, (kv.group.kv_heads, -1)))
    own_sinks = None if sinks is None else sinks[0].view(kv.group.kv_heads, -1)
    attended = []
    for slots, count in zip(view.pages.slots(), view.pages.counts):
        rows = kv.take(torch.from_numpy(slots)).transpose(1, 2).contiguous()  # [2, KV heads, rows, dim]
        for stop in range(len(slots) - count + 1, len(slots) + 1):
            keys, values = rows[:, :, max(stop - (view.pages.window or stop), 0) : stop]
            attended.append(_attend_to_chosen(view, number, next(queries), keys, values, own_sinks))
    return torch.stack(attended).flatten(1, 2)


def _attend_to_chosen(
    view: SelectiveView, layer: int, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    scores: Tensor = query @ keys.mT * keys.shape[2] ** -0.5  # [KV heads, query heads of each, rows]
    with blaming("A SelectiveView", "choose"):
        given = np.asarray(view.choose(Candidates(layer, query.numpy(), keys.numpy())))
        if given.dtype != np.bool_:
            raise ValueError(f"it must return {list(keys.shape[:2])} booleans, not {given.dtype}")
        unread = torch.from_numpy(~np.broadcast_to(given, keys.shape[:2]))[:, None]
        if unread.all(-1).any() and not view.mean_for_unread:
            raise ValueError("it chose no row for a head")
    share = 1 - float(unread.float().mean())
    view.shares_read.append((1 + share) / 2 if view.mean_for_unread else share)  # the weights take every key
    if not view.mean_for_unread:
        return softmax_with(sinks, scores.masked_fill(unread, -torch.inf)) @ values
    weights = softmax_with(sinks, scores)
    unread_weight = (weights * unread).sum(-1, keepdim=True)
    return weights.masked_fill(unread, 0) @ values + unread_weight * values.mean(1, keepdim=True)
