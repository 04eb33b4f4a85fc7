"""Caches and plans for tests that run a back end without a strategy."""

from kvchat.backends.cache import CacheGroup
from kvchat.core.plan import GroupPlan, PartialView, Plan
from kvchat_weights.config import AttentionSpec

NO_VIEW = PartialView([])


def group_of(layers, kv_heads, head_dim, dtype):
    return CacheGroup(dict.fromkeys(range(layers), AttentionSpec(kv_heads, kv_heads, head_dim)), dtype)


def plan_of(rows, slots=None):
    """For a pass that does not attend. The rows are its tokens, positions and outputs."""
    return Plan(rows, rows, [0], rows, [] if slots is None else [GroupPlan(slots, {None: NO_VIEW})])
