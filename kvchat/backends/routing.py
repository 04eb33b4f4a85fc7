"""Sends each pass to the back end, or through on_host.py if its attention needs a plugin's code."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from kvchat.core.plan import Plan, SelectiveView
from kvchat_weights.arrays import Array

from .base import AnyBackend, Forward
from .cache import Cache

Run = Callable[[Plan], Array]


def capture(backend: AnyBackend, forward: Forward[Any, Any], caches: Sequence[Cache]) -> Run:
    @cache
    def on_host() -> Run:
        from .on_host import AttentionOnHost  # imports torch

        return AttentionOnHost(backend, forward, caches)

    if any(each.group.row_format for each in caches):
        return on_host()
    on_backend = backend.capture(forward, caches)

    def run(plan: Plan) -> Array:
        is_selective = any(isinstance(view, SelectiveView) for group in plan.groups for view in group.views.values())
        return on_host()(plan) if is_selective else on_backend(plan)

    return run
