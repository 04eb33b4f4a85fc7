"""The confusions that docs/strategies.md answers, each against transformers."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kvchat
from kvchat.backends.flex import RECOMPILE_LIMIT
from kvchat.plugin import Span
from kvchat_strategies.block_mask_sliced import BlockMaskSliced, slice_block_mask
from tests.support import BACKENDS, oracle_logprobs, random_ids


def attach(tiny, strategy, backend="native", context=64):
    return kvchat.load(tiny, strategy=strategy, backend=backend, context=context, max_batch=3, kv_dtype="f32").strategy


def assert_matches(tiny, logits, ids):
    torch.testing.assert_close(logits.log_softmax(-1), oracle_logprobs(tiny, ids)[-1], atol=2e-4, rtol=0)


def last_view(strategy, sequences):
    return strategy.select([Span(each, len(each) - 1, each.tokens[-1:]) for each in sequences], None)


def test_1_the_cache_does_not_grow_only_the_mask_does(tiny):
    strategy = attach(tiny, "static-masked", "torch")
    sequence, address = strategy.open(), strategy.cache.layers[0].data.data_ptr()
    for length, token in enumerate(random_ids(20), 1):
        logits = strategy.step([sequence], [[token]])
        assert last_view(strategy, [sequence]).mask.tolist() == [[True] * length + [False] * (64 - length)]
        assert strategy.usage().reserved == strategy.usage().read == 64 * strategy.cache_manager.slot_bytes
    assert strategy.cache.layers[0].data.data_ptr() == address
    assert_matches(tiny, logits[0, 0], sequence.tokens)


@pytest.mark.parametrize("backend", BACKENDS)
def test_2_position_48_follows_a_prefill_of_48(tiny, backend):
    strategy, ids = attach(tiny, "static-masked", backend), random_ids(49)
    strategy.prefill([sequence := strategy.open()], [ids[:48]])
    assert_matches(tiny, strategy.step([sequence], [ids[48:]])[0, 0], ids)


@pytest.mark.parametrize("backend", BACKENDS)
def test_3_a_ragged_batch_is_rolled_into_one_column(tiny, backend):
    strategy = attach(tiny, "static-masked:align=right", backend)
    short, long = batch = [strategy.open(), strategy.open()]
    strategy.prefill(batch, [random_ids(2), random_ids(9, seed=1)])
    assert last_view(strategy, batch).mask[:, 0].all()
    logits = strategy.step(batch, [[5], [6]])
    assert [row.nonzero().flatten().tolist() for row in last_view(strategy, batch).mask] == [[7, 8, 9], [*range(10)]]
    for sequence, row in zip(batch, logits):
        assert_matches(tiny, row[0], sequence.tokens)
    strategy.close(long)
    assert_matches(tiny, strategy.step([short], [[7]])[0, 0], short.tokens)
    assert last_view(strategy, [short]).mask[0, :5].tolist() == [True] * 4 + [False]


def test_4_lengths_are_an_int32_vector_sized_by_the_batch(tiny):
    strategy = attach(tiny, "paged:page_size=4")
    batch = [strategy.open(), strategy.open()]
    logits = strategy.prefill(batch, [random_ids(18), random_ids(18, seed=1)])
    view = last_view(strategy, batch)
    assert (view.lengths.dtype, view.lengths.tolist(), view.table.shape) == (torch.int32, [18, 18], (2, 5))
    assert_matches(tiny, logits[1], batch[1].tokens)


MASKS = {
    "causal": {},
    "window": {"window": 100, "sinks": 4},
    "prefix": {"prefix": 150},
    "prefix per head": {"prefix": 150, "mask_mod": lambda b, h, q, k: (h % 2 == 0) | (q - k < 70)},
}


@pytest.mark.parametrize(
    ("kind", "compiled"),
    [
        *((kind, False) for kind in MASKS),
        pytest.param("prefix per head", True, marks=pytest.mark.slow),
        pytest.param("window", True, marks=pytest.mark.exhaustive),
    ],
)
def test_5_one_row_sliced_from_a_block_mask_equals_dense_attention(tiny, kind, compiled):
    mask = attach(tiny, BlockMaskSliced(**MASKS[kind]), context=384)._masks[None].to_torch()
    heads = 6 if "per head" in kind else None
    theirs = create_block_mask(mask.mask_mod, None, heads, 384, 384, device="cpu")
    assert mask.to_dense().equal(theirs.to_dense()) and mask.full_kv_num_blocks.equal(theirs.full_kv_num_blocks)

    q, k, v = torch.randn(3, 1, 6, 384, 16, generator=torch.Generator().manual_seed(0))
    at = torch.arange(384)
    dense = mask.mask_mod(0, torch.arange(6)[:, None, None], at[:, None], at)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense)
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True) if compiled else flex_attention
    with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
        for p in (127, 128, 129, 380):
            actual = attend(q[:, :, p : p + 1].contiguous(), k, v, block_mask=slice_block_mask(mask, p, p + 1))
            torch.testing.assert_close(actual, expected[:, :, p : p + 1], atol=1e-5, rtol=0)
