"""What the conformance checks run on: a strategy over a tiny model, with every pass compared with a reference."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.backends.choose import choose_backend
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy
from kvchat.core.plan import Plan

from .recompute import recompute
from .selfcheck import TOLERANCES
from .tiny import POISON, reference_model, tiny_model


class Bench:
    def __init__(self, strategy: Strategy, backend: AnyBackend, **config: int) -> None:
        self._unattached = strategy
        self._model = tiny_model(backend, "none", **config)
        self.reference = reference_model("none", **config)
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

    def expected(self, sequence: Sequence, outputs: int) -> Tensor:
        return recompute(self.reference, sequence.tokens, outputs)

    def _verify(self, run: Callable[[], Tensor], sequences: list[Sequence], rows: list[list[int]], kept: int) -> None:
        texts = [sequence.tokens + row for sequence, row in zip(sequences, rows)]
        logits = run().cpu()
        assert [sequence.tokens for sequence in sequences] == texts, "the sequences do not hold what they were fed"
        expected = torch.stack([self.expected(sequence, kept) for sequence in sequences])
        torch.testing.assert_close(logits, expected, atol=self.tolerance, rtol=0)

    def run_random_program(self, longest: int, actions: int) -> None:
        strategy = self.strategy
        draw = self.random
        opening = self.tokens(longest)  # prompts often begin alike
        for _ in range(actions):
            live = strategy.sequences
            batch = draw.sample(live, draw.randint(1, len(live))) if live else []
            room = longest - max(map(len, batch), default=0)
            action = draw.choice(["open", "fork", "prefill", "prefill", "step", "step", "step", "truncate", "close"])
            if action in ("open", "fork") and len(live) < strategy.max_batch:
                if batch and action == "fork":
                    strategy.fork(batch[0])
                else:
                    strategy.open()
            elif batch and action == "prefill" and room:
                sources = [draw.choice([opening[len(sequence) :], self.tokens(room)]) for sequence in batch]
                self.prefill(batch, [source[: draw.randint(1, min(room, 40))] for source in sources])
            elif batch and action == "step" and room:
                self.step(batch, min(room, draw.choice([1, 1, 3])))
            elif batch and action == "close":
                strategy.close(batch[0])
            elif batch:
                strategy.truncate(batch[0], draw.randint(0, len(batch[0])))


AnyBench = TypeVar("AnyBench", bound=Bench)
Check = Callable[..., None]  # check(strategy, backend="auto"); either may be a name


def registering(checks: list[Check], bench: type[AnyBench]) -> Callable[[Callable[[AnyBench], None]], Check]:
    """A decorator: it turns `body(bench)` into `check(strategy, backend)`, and adds that to `checks`."""

    def register(body: Callable[[AnyBench], None]) -> Check:
        def check(strategy: str | Strategy, backend: str | AnyBackend = "auto") -> None:
            body(bench(parse_strategy(strategy), _backend(backend) if isinstance(backend, str) else backend))

        check.__name__ = body.__name__
        checks.append(check)
        return check

    return register


@functools.cache
def _backend(name: str) -> AnyBackend:
    return choose_backend(name, None, threads=2)


@contextmanager
def raises(kind: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


@contextmanager
def interrupting(strategy: Strategy) -> Iterator[None]:
    """Ctrl-C comes once the block's first pass has written its keys and values."""
    cache = strategy.cache_manager
    forward = cache.forward

    def interrupted(plan: Plan) -> Tensor:
        forward(plan)
        raise KeyboardInterrupt

    cache.forward = interrupted
    with raises(KeyboardInterrupt):
        yield
    cache.forward = forward
