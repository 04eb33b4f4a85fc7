"""One pass: from spans to a plan, and from a plan that has run to cached tokens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from kvchat.core.errors import ModelError
from kvchat.core.plan import AnyView, GroupPlan, Plan, SelectiveView
from kvchat.core.states import StatePlan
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
    placements: list[Placement],
    forward: Callable[[Plan], Array],
    spans: list[Span],
    pending: PendingTokens | None,
    before_commit: Callable[[Span], None] | None,
    advancing: AbstractContextManager[StatePlan | None],
) -> Array:
    with appending(placements, spans), advancing as recurrent:
        plan = _plan(placements, spans, recurrent)
        logits = interruptible(forward, replace(plan, pending=pending.on_device) if pending else plan)
        for span, token in zip(spans, pending.read() if pending else []):
            span.tokens[0] = token
        for placement, own in zip(placements, plan.groups):
            if own.observed:
                placement.keep_queries(spans, own.observed)
            selective = [view for view in own.views.values() if isinstance(view, SelectiveView)]
            shares = [share for view in selective for share in view.shares_read]
            placement.share_read = sum(shares) / len(shares) if shares else 1
        if before_commit:
            for span in spans:
                before_commit(span)
    for span in spans:
        span.sequence.computed += len(span.tokens)
    return logits


def run_trial(
    placements: list[Placement],
    forward: Callable[[Plan], Array],
    span: Span,
    advancing: AbstractContextManager[StatePlan | None],
) -> None:
    """Its rows stay, beyond the sequence's end, until the strategy releases them. If it fails, all the trial's go."""
    try:
        for placement in placements:
            placement.reserve(span)
        with advancing as recurrent:
            interruptible(forward, _plan(placements, [span], recurrent))
    except BaseException:
        for placement in placements:
            placement.release(span.sequence, len(span.sequence), span.stop)
        raise


@contextmanager
def appending(placements: list[Placement], spans: list[Span]) -> Iterator[None]:
    """The block fills the spans' slots. Their tokens count as cached only if it succeeds."""
    try:
        for span in spans:
            for placement in placements:
                placement.reserve(span)
        yield
        for span in spans:
            span.sequence.tokens.extend(span.tokens)
            for placement in placements:
                placement.committed(span)
    except BaseException:
        uncommitted = [span for span in spans if len(span.sequence) < span.stop]
        for span in uncommitted:
            for placement in placements:
                placement.release(span.sequence, span.start, span.stop)
        raise


def _plan(placements: list[Placement], spans: list[Span], recurrent: StatePlan | None) -> Plan:
    groups = [_group_plan(each, spans) for each in placements]
    plan = Plan(tokens=[], positions=[], starts=[], outputs=[], groups=groups, recurrent=recurrent)
    for span in spans:
        plan.starts.append(len(plan.tokens))
        plan.tokens.extend(span.tokens)
        plan.positions.extend(span.positions)
        plan.outputs.extend(range(len(plan.tokens) - span.outputs, len(plan.tokens)))
    return plan


def views_of(placement: Placement, spans: list[Span]) -> dict[int | None, AnyView]:
    views = {window: placement.select(spans, window) for window in placement.cache_group.windows}
    if any(isinstance(view, SelectiveView) for view in views.values()) and not placement.approximate:
        raise ModelError(f"{placement} returns a SelectiveView, so its `approximate` must be true. Correct it.")
    return {window: placement.cache.locate_view(view) for window, view in views.items()}


def _group_plan(placement: Placement, spans: list[Span]) -> GroupPlan:
    slots: list[int] = []
    for span in spans:
        for run in placement.extents(span.sequence, span.start, span.stop):
            slots.extend(run)
    views = views_of(placement, spans)
    return GroupPlan(
        placement.cache.locate(slots), views, placement.wanted_queries(spans), placement.wanted_weights(spans)
    )
