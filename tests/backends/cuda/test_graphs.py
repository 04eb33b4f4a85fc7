"""Recording and replaying, on a GPU or with a double of its graphs."""

import gc
import weakref
from collections import Counter

import pytest
import torch

from kvchat.backends.base import cache_groups
from kvchat.backends.cuda.flash import find_flash
from kvchat.backends.cuda.graphs import Graphs
from kvchat.cache.registry import parse_strategy
from kvchat.core.plan import GroupPlan, PagedView, Plan
from kvchat.diagnostics.recompute import recompute
from kvchat.diagnostics.selfcheck import TOLERANCES, largest_error, sampler_error
from kvchat.diagnostics.tiny import POISON, reference_model, tiny_model
from kvchat.plugin import SlabStrategy
from tests.backends.cuda.flash_double import FlashDouble
from tests.backends.cuda.graph_double import CudaDouble, GraphDouble
from tests.backends.cuda.support import DEVICE, ON_GPU, assert_close, cuda_backend


@pytest.fixture
def cuda_double(monkeypatch):
    return None if ON_GPU else CudaDouble(monkeypatch)


@pytest.fixture
def counts(monkeypatch, cuda_double):
    """Of captures and replays, by the real graphs or by their double."""
    counted = Counter()

    kind = torch.cuda.CUDAGraph if ON_GPU else GraphDouble

    def count(name, method):
        monkeypatch.setattr(kind, method.__name__, lambda graph: counted.update([name]) or method(graph))

    count("captures", kind.capture_end)
    count("replays", kind.replay)
    return counted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paged", "static-masked"])  # eager FlexAttention cannot be recorded
def test_replays_of_batches_drafts_and_single_steps_are_right(counts, name):
    assert largest_error(cuda_backend(), parse_strategy(name)) < TOLERANCES["f32"]
    assert counts == {"captures": 3, "replays": 3}


@pytest.mark.slow
def test_heads_of_different_lengths_step_in_a_graph(counts):
    logits = []
    for model in (tiny_model(cuda_backend()), reference_model()):
        strategy = parse_strategy("kvzip:block=16,keep=0.4").attach(model, 64, 3, "f32")
        batch = [strategy.open() for _ in range(3)]
        strategy.prefill(batch, [range(18), range(9, 12), range(20, 22)])
        logits.append(torch.cat([strategy.step(batch, [[token]] * 3).cpu() for token in (5, 6)]))
        assert batch[0].forgotten
    torch.testing.assert_close(*logits, atol=TOLERANCES["f32"], rtol=0)
    assert counts == {"captures": 1, "replays": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "page_size", "precision"), [("paged attention", 4, "f32"), ("flash-attn", 256, "f16")]
)
def test_sliding_layers_with_freed_rows_are_right_eagerly_and_in_replays(
    counts, cuda_double, kernel, page_size, precision
):
    if ON_GPU and kernel == "flash-attn" and not find_flash():
        pytest.skip("the double reads lengths on the host, which a real graph forbids")
    backend, shape = cuda_backend(precision), {"sliding_window": 5}  # 25 tokens are kept
    if not ON_GPU:
        backend.flash = cuda_double.as_kernel(FlashDouble())
    backend.trusts = {kernel, "paged graph"}.__contains__
    strategy = parse_strategy(f"paged:page_size={page_size}").attach(tiny_model(backend, **shape), 1024, 2)
    # Both prompts free a page. The long text frees another in its third step, and the short one in its first.
    lengths = [3 * page_size + 22, 2 * page_size + 24]
    texts = [[(7 * index + length) % POISON for index in range(length + 4)] for length in lengths]
    batch = [strategy.open(), strategy.open()]
    strategy.prefill(batch, [texts[0][:-6], texts[1][:-7]])
    assert all(each.earliest_truncation for each in batch)

    actual = [strategy.prefill(batch, [text[len(each) : -4] for each, text in zip(batch, texts)])]
    assert not counts
    before = [each.earliest_truncation for each in batch]
    actual += [strategy.step(batch, [[text[index]] for text in texts])[:, 0] for index in range(-4, 0)]
    assert counts == {"captures": 1, "replays": 3}
    assert [each.earliest_truncation - old for each, old in zip(batch, before)] == [page_size] * 2

    expected = torch.stack([recompute(reference_model(**shape), text, outputs=5) for text in texts])
    torch.testing.assert_close(torch.stack(actual, 1).cpu(), expected, atol=TOLERANCES[precision], rtol=0)


@pytest.mark.slow
def test_the_sampler_is_replayed(counts):
    assert sampler_error(cuda_backend()) < 1e-4
    assert counts == {"captures": 2, "replays": 4}


@pytest.mark.slow
def test_exchanges_between_ranks_run_once_a_step_between_graphs_and_without_padding(counts):
    def run(backend):
        model, exchanged = tiny_model(backend, num_hidden_layers=1, layer_types=["full_attention"]), []

        def exchange(x):
            exchanged.append(len(x))
            return x * len(exchanged)

        def forward(ops):
            project_out = ops.project_out
            ops.project_out = lambda *args, **kwargs: ops.call(exchange, project_out(*args, **kwargs), 44)
            return model.forward(ops)

        step = backend.capture(forward, [model.allocate(*cache_groups(model.config, backend, "auto"), 64)])
        logits = []
        for position, rows in enumerate((4, 3, 4)):
            table = torch.arange(rows, dtype=torch.int32)[:, None]
            view = PagedView(16, table, torch.full((rows,), position + 1, dtype=torch.int32), [1] * rows)
            slots = [16 * row + position for row in range(rows)]
            each, groups = list(range(rows)), [GroupPlan(slots, {None: view})]
            logits.append(step(Plan([position + 5] * rows, [position] * rows, each, each, groups)))
        return torch.cat(logits), exchanged

    without_graphs = cuda_backend()
    without_graphs.trusts = lambda name: False
    (expected, _), (actual, exchanged) = run(without_graphs), run(cuda_backend())
    assert exchanged == [4, 4, 3, 3, 4, 4]
    assert_close(actual, expected, "f32")
    assert counts["captures"] == 3


def test_after_a_capture_fails_all_is_recorded_anew(counts):
    graphs, x, calls = Graphs(DEVICE), torch.ones(1, device=DEVICE), []

    def twice(outside):
        calls.append("twice")
        return x * 2

    def fails_in_capture(outside):
        result = x * 3
        if not gc.isenabled():
            raise torch.OutOfMemoryError
        return result

    graphs.run("twice", twice)
    with pytest.raises(torch.OutOfMemoryError):
        graphs.run("fails", fails_in_capture)
    assert gc.isenabled()
    for value in (2, 3):
        x.fill_(value)
        assert graphs.run("twice", twice).item() == 2 * value
    assert len(calls) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paged", "static-masked", "block-mask-sliced:window=9"])
def test_graphs_go_with_their_strategy_and_do_not_wait_for_the_collector(name, monkeypatch):
    made, initialize = [], Graphs.__init__
    backend = cuda_backend()
    monkeypatch.setattr(
        Graphs, "__init__", lambda self, *args: made.append(weakref.ref(self)) or initialize(self, *args)
    )
    strategy = parse_strategy(name).attach(tiny_model(backend), 128)
    strategy.step([strategy.open()], [[1]])
    gc.disable()
    try:
        del strategy
        assert [each() for each in made] == [None]
    finally:
        gc.enable()


def test_a_view_with_a_row_for_each_token_is_not_padded_as_sequences_are(counts):
    class PerToken(SlabStrategy):
        def select(self, spans, window):
            lengths = torch.arange(spans[0].start, spans[0].stop, dtype=torch.int32) + 1
            return PagedView(self.context, torch.zeros_like(lengths)[:, None], lengths, [1] * len(lengths), window)

    strategy = PerToken().attach(tiny_model(cuda_backend()), 64)
    logits = strategy.step([strategy.open()], [[1, 2, 3]])[0]
    assert not counts and (logits.cpu() - recompute(reference_model(), [1, 2, 3], 3)).abs().max() < TOLERANCES["f32"]
