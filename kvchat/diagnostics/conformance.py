"""The checks behind kvchat.testing. Each runs a tiny model, and compares its logits with recomputation."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.backends.choose import choose_backend
from kvchat.cache import snapshot
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy, runner_of
from kvchat.core.errors import CacheFullError
from kvchat.core.plan import Plan

from .recompute import recompute
from .selfcheck import TOLERANCES
from .tiny import POISON, reference_model, tiny_model

CHECKS: list[Callable[..., None]] = []  # check(strategy, backend="auto"); either may be a name


class Bench:
    """A strategy under test. Every pass through it is checked."""

    def __init__(self, strategy: Strategy, backend: AnyBackend) -> None:
        self._unattached = strategy
        self._model = tiny_model(backend)
        self._reference = reference_model()
        self.random = random.Random(0)

    def attach(self, context: int = 160, max_batch: int = 4) -> Strategy:
        precision = self._model.backend.precision
        self.tolerance = TOLERANCES[precision]
        self.strategy = self._unattached.attach(self._model, context, max_batch, precision)
        return self.strategy

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(POISON), k=count)

    def start(self, tokens: list[int]) -> Sequence:
        sequence = self.strategy.open()
        self.prefill([sequence], [tokens])
        return sequence

    def prefill(self, sequences: list[Sequence], rows: list[list[int]]) -> None:
        self._verify(lambda: self.strategy.prefill(sequences, rows)[:, None], sequences, rows, 1)

    def step(self, sequences: list[Sequence], count: int = 1) -> None:
        rows = [self.tokens(count) for _ in sequences]
        self._verify(lambda: self.strategy.step(sequences, rows), sequences, rows, count)

    def _verify(self, run: Callable[[], Tensor], sequences: list[Sequence], rows: list[list[int]], kept: int) -> None:
        texts = [sequence.tokens + row for sequence, row in zip(sequences, rows)]
        logits = run().cpu()
        assert [sequence.tokens for sequence in sequences] == texts, "the sequences do not hold what they were fed"
        expected = torch.stack([recompute(self._reference, text, kept) for text in texts])
        torch.testing.assert_close(logits, expected, atol=self.tolerance, rtol=0)


def _check(body: Callable[[Bench], None]) -> Callable[..., None]:
    def check(strategy: str | Strategy, backend: str | AnyBackend = "auto") -> None:
        body(Bench(parse_strategy(strategy), _backend(backend) if isinstance(backend, str) else backend))

    check.__name__ = body.__name__
    CHECKS.append(check)
    return check


@functools.cache
def _backend(name: str) -> AnyBackend:
    return choose_backend(name, None, threads=2)


@contextmanager
def _raises(kind: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


@_check
def capacity_changes_no_logit(bench: Bench) -> None:
    for context in (64, 4096):
        bench.attach(context, max_batch=1)
        bench.step([bench.start(bench.tokens(48))])


@_check
def prefill_appends(bench: Bench) -> None:
    bench.attach()
    bench.prefill([bench.start(bench.tokens(5))], [bench.tokens(2)])


@_check
def block_and_chunk_boundaries_do_not_show(bench: Bench) -> None:
    strategy = bench.attach(context=300, max_batch=1)
    sequence = bench.start(bench.tokens(126))
    for _ in range(4):
        bench.step([sequence])
    strategy.truncate(sequence, 125)
    bench.step([sequence], 7)
    strategy.truncate(sequence, 3)
    bench.prefill([sequence], [bench.tokens(290)])


@_check
def rows_of_a_ragged_batch_are_independent(bench: Bench) -> None:
    strategy = bench.attach()
    first, second, third = (strategy.open() for _ in range(3))
    bench.prefill([first, second, third], [bench.tokens(2), bench.tokens(9), bench.tokens(33)])
    for batch in ([first, second, third], [third, first], [second], [first, second]):
        bench.step(batch)
    bench.step([second, third], 3)


@_check
def a_repeated_prompt_gets_the_same_answer(bench: Bench) -> None:
    strategy = bench.attach()
    prompt = bench.tokens(32)
    first = bench.start(prompt)
    bench.step([bench.start(prompt)])
    strategy.close(first)
    bench.step([bench.start(prompt[:16]), bench.start([*prompt[:20], *bench.tokens(20)])])


@_check
def forks_do_not_disturb_each_other(bench: Bench) -> None:
    strategy = bench.attach()
    parent = bench.start(bench.tokens(37))
    child = strategy.fork(parent)
    other = strategy.fork(parent)
    strategy.truncate(child, 21)
    bench.prefill([child], [bench.tokens(20)])
    bench.step([parent, other, child])
    strategy.close(parent)
    bench.step([other, child])


@_check
def nan_does_not_outlive_its_tokens(bench: Bench) -> None:
    strategy = bench.attach(max_batch=1)
    clean = bench.tokens(40)
    spoilt = strategy.open()
    assert strategy.prefill([spoilt], [[*clean[:20], POISON, *clean[20:]]]).isnan().all()
    strategy.close(spoilt)
    sequence = bench.start(clean[:19])
    strategy.step([sequence], [[POISON] * 3])
    strategy.truncate(sequence, 19)
    bench.step([sequence])


@_check
def a_full_cache_raises_before_anything_changes(bench: Bench) -> None:
    strategy = bench.attach(context=40, max_batch=2)
    short = bench.start(bench.tokens(5))
    long = bench.start(bench.tokens(39))
    before = strategy.usage()
    attempts: list[Callable[[], object]] = [
        strategy.open,
        lambda: strategy.fork(short),
        lambda: strategy.step([short, long], [[1, 2], [3, 4]]),
    ]
    for attempt in attempts:
        with _raises(CacheFullError):
            attempt()
    assert (strategy.usage(), len(short), len(long)) == (before, 5, 39)
    bench.step([short, long])


@_check
def an_interrupted_pass_leaves_a_valid_cache(bench: Bench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(14))
    forward = runner_of(strategy).forward
    before = strategy.usage()

    def interrupted(plan: Plan) -> Tensor:
        forward(plan)
        raise KeyboardInterrupt

    runner_of(strategy).forward = interrupted
    with _raises(KeyboardInterrupt):
        strategy.prefill([sequence], [[POISON] * 30])
    runner_of(strategy).forward = forward
    assert (strategy.usage(), len(sequence)) == (before, 14)
    bench.step([sequence])


@_check
def a_saved_sequence_goes_on_in_a_new_cache(bench: Bench) -> None:
    saved = snapshot.take(bench.attach(context=300), bench.start(bench.tokens(270)))
    strategy = bench.attach(context=290)
    other = bench.start(bench.tokens(5))
    restored = strategy.open()
    snapshot.restore(strategy, restored, saved)
    bench.step([restored, other])
    strategy.truncate(restored, 100)
    bench.prefill([restored], [bench.tokens(9)])


@_check
def usage_adds_up(bench: Bench) -> None:
    strategy = bench.attach()
    sequences = [bench.start(bench.tokens(count)) for count in (3, 30)]
    slot = strategy.cache.shape.slot_bytes
    usage = strategy.usage()
    assert usage.reserved >= usage.used == 33 * slot and usage.read > 0
    for sequence in sequences:
        strategy.close(sequence)
    assert strategy.usage().used == strategy.usage().reserved == 0


@_check
def random_programs_agree_with_recomputation(bench: Bench) -> None:
    strategy = bench.attach(context=90)
    draw = bench.random
    opening = bench.tokens(90)  # prompts often begin alike
    for _ in range(120):
        live = strategy.sequences
        batch = draw.sample(live, draw.randint(1, len(live))) if live else []
        room = strategy.context - max(map(len, batch), default=0)
        action = draw.choice(["open", "fork", "prefill", "prefill", "step", "step", "step", "truncate", "close"])
        if action in ("open", "fork") and len(live) < strategy.max_batch:
            _ = strategy.fork(batch[0]) if batch and action == "fork" else strategy.open()
        elif batch and action == "prefill" and room:
            sources = [draw.choice([opening[len(sequence) :], bench.tokens(room)]) for sequence in batch]
            bench.prefill(batch, [source[: draw.randint(1, min(room, 40))] for source in sources])
        elif batch and action == "step" and room:
            bench.step(batch, min(room, draw.choice([1, 1, 3])))
        elif batch and action == "close":
            strategy.close(batch[0])
        elif batch:
            strategy.truncate(batch[0], draw.randint(0, len(batch[0])))
