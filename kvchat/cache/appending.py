"""One pass: from spans to a plan, and from a plan that has run to cached tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from kvchat.core.plan import GroupPlan, Plan
from kvchat.system.interrupts import interruptible
from kvchat_weights.arrays import Array

from .placement import Placement
from .sequence import Span

if TYPE_CHECKING:
    from torch import Tensor


class PendingTokens(NamedTuple):
    """Tokens that the device is still sampling."""

    on_device: "Tensor"
    read: Callable[[], list[int]]  # waits for them


def run_pass(
    groups: list[Placement], forward: Callable[[Plan], Array], spans: list[Span], pending: PendingTokens | None
) -> Array:
    with appending(groups, spans):
        plan = _plan(groups, spans)
        logits = interruptible(forward, replace(plan, pending=pending.on_device) if pending else plan)
        for span, token in zip(spans, pending.read() if pending else []):
            span.tokens[0] = token
        for group, own in zip(groups, plan.groups):
            if own.observed:
                group.keep_queries(spans, own.observed)
    for span in spans:
        span.sequence.computed += len(span.tokens)
    return logits


@contextmanager
def appending(groups: list[Placement], spans: list[Span]) -> Iterator[None]:
    """The block fills the spans' slots. Their tokens count as cached only if it succeeds."""
    try:
        for span in spans:
            for group in groups:
                group.reserve(span)
        yield
        for span in spans:
            span.sequence.tokens.extend(span.tokens)
            for group in groups:
                group.committed(span)
    except BaseException:
        uncommitted = [span for span in spans if len(span.sequence) < span.stop]
        for span in uncommitted:
            for group in groups:
                group.release(span.sequence, span.start, span.stop)
        raise


def _plan(groups: list[Placement], spans: list[Span]) -> Plan:
    plan = Plan(tokens=[], positions=[], starts=[], outputs=[], groups=[_group_plan(each, spans) for each in groups])
    for span in spans:
        plan.starts.append(len(plan.tokens))
        plan.tokens.extend(span.tokens)
        plan.positions.extend(span.positions)
        plan.outputs.extend(range(len(plan.tokens) - span.outputs, len(plan.tokens)))
    return plan


def _group_plan(group: Placement, spans: list[Span]) -> GroupPlan:
    slots: list[int] = []
    for span in spans:
        for run in group.extents(span.sequence, span.start, span.stop):
            slots.extend(run)
    views = {window: group.select(spans, window) for window in group.cache.group.windows}
    return GroupPlan(slots, views, group.wanted_queries(spans))
