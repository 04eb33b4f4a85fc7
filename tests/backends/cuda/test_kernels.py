"""Every Triton kernel against the reference."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from kvchat.backends.base import DTYPES, CacheShape
from kvchat.backends.cuda import elementwise, quantized
from kvchat.backends.cuda.paged_attention import paged_attention
from kvchat.backends.reference import Inputs, TorchOps
from kvchat.backends.torch_cache import TorchCache
from kvchat.core.formats import Q4, Q8, Format, pad_to
from kvchat.models.quantization.encode import quantize
from tests.backends.cuda.support import DEVICE, ON_GPU, PRECISIONS, assert_close, dense_attention, randn

pytestmark = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("width", [1, 44, 960, 4099])
@pytest.mark.parametrize("with_residual", [False, True])
def test_norm(precision, width, with_residual):
    x, delta, weight = randn(3, width), randn(3, width, dtype=DTYPES[precision]), randn(width)
    total = x + delta if with_residual else x.clone()
    out = elementwise.add_norm(x, delta if with_residual else None, weight, 1e-5, DTYPES[precision])
    assert_close(out, F.rms_norm(total, (width,), weight, 1e-5), precision)
    assert_close(x, total, "f32")


@pytest.mark.parametrize("width", [1, 75, 2560])
def test_gate(precision, width):
    both = randn(3, 2 * width, dtype=DTYPES[precision]) * 4
    assert_close(elementwise.gate(both), F.silu(both[:, :width].float()) * both[:, width:], precision)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(1, 1, 2), (6, 2, 24), (7, 1, 128)])
@pytest.mark.parametrize(("normed", "rotated", "q8"), [(0, 1, 0), (1, 1, 0), (1, 0, 0), (0, 1, 1)])
def test_rotate_and_store(precision, heads, kv_heads, dim, normed, rotated, q8):
    qkv, slots = randn(3, (heads + 2 * kv_heads) * dim, dtype=DTYPES[precision]), int32([9, 0, 4]).long()
    angles, norms = randn(3, dim) if rotated else None, (randn(dim), randn(dim)) if normed else None
    ours, theirs = (TorchCache(CacheShape(2, kv_heads, dim, "q8" if q8 else precision), 10, DEVICE) for _ in range(2))
    reference = TorchOps(Inputs(slots.expand(3, 3), slots, {}), theirs, DTYPES[precision])
    expected = reference.rotate_and_store(qkv, angles, 1, norms, 1e-6)
    assert_close(elementwise.rotate_store(qkv, angles, norms, 1e-6, slots, ours.layers[1]), expected, precision)
    assert_close(ours.read(0, 11), theirs.read(0, 11), precision)


@pytest.mark.parametrize(
    ("format", "balanced"), [(Q8, True), (Q4, True), (Format(8, 32), False), (Format(4, 64), False)]
)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 67, 300), (70, 75, 96)])
def test_quantised_product(precision, format, balanced, rows, outputs, inputs):
    balance = pad_to(2 ** torch.rand(inputs), 32, value=1) if balanced else None
    weight = quantize(torch.randn(outputs, inputs) / inputs**0.5, format, balance).to(DEVICE)
    x, bias = randn(rows, inputs, dtype=DTYPES[precision]), randn(outputs, dtype=DTYPES[precision])
    assert_close(quantized.product(x, weight, bias), F.linear(x.float(), weight.values(), bias.float()), precision)


@pytest.mark.parametrize(
    ("group", "dim", "page", "lengths", "counts", "window", "q8"),
    [
        (1, 2, 1, [1], [1], None, False),
        (3, 24, 16, [15, 16, 17], [1, 1, 1], None, False),
        (7, 64, 5, [600, 3], [1, 1], None, False),  # split along the keys, with empty shares
        (4, 128, 256, [257, 256], [1, 1], None, False),
        (3, 40, 16, [90, 33, 1], [70, 2, 1], None, False),  # a ragged prefill in tiles
        (20, 16, 7, [300], [9], 21, False),
        (2, 64, 16, [700], [1], 300, False),
        (3, 64, 16, [290, 40], [5, 1], None, True),
    ],
)
def test_paged_attention(precision, group, dim, page, lengths, counts, window, q8):
    width = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * width).view(len(lengths), width).to(DEVICE)
    cache = TorchCache(CacheShape(1, 2, dim, "q8" if q8 else precision), table.numel() * page, DEVICE).layers[0]
    (cache.scales if q8 else cache.data).fill_(torch.nan)  # wherever no token is
    q, expected = randn(sum(counts), 2 * group, dim, dtype=DTYPES[precision]), []
    for pages, length, own in zip(table, lengths, q.split(counts)):
        slots = (pages[:, None] * page + torch.arange(page, device=DEVICE)).flatten()[:length]
        cache.put(slots, randn(2, length, 2, dim))
        expected.append(dense_attention(own, *cache.take(slots), window))
    starts = int32([0, *accumulate(counts)])
    actual = paged_attention(q, cache, table.int(), int32(lengths), starts, page, max(counts), window)
    assert_close(actual, torch.cat(expected), precision)


def test_offsets_past_2_to_the_31_do_not_overflow(precision):
    """On a CPU the pool is untouched memory, so it costs nothing."""
    slots = 2**31 // 128 + 32
    if ON_GPU and torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("the pool needs up to 17 GB")
    if not ON_GPU and precision == "f32":
        pytest.skip("more address space than a small machine grants; the arithmetic is the same")
    cache = TorchCache(CacheShape(1, 1, 128, precision), slots, DEVICE).layers[0]
    qkv, written = randn(20, 3 * 128, dtype=DTYPES[precision]), torch.arange(slots - 32, slots - 12, device=DEVICE)
    q = elementwise.rotate_store(qkv, None, None, 0.0, written, cache).view(20, 1, 128)
    keys, values = qkv[:, None, 128:256], qkv[:, None, 256:]
    assert cache.take(written).equal(torch.stack((keys, values)))
    table = int32([[slots // 16 - 2, slots // 16 - 1]])
    actual = paged_attention(q, cache, table, int32([20]), int32([0, 20]), 16, 20, None)
    assert_close(actual, dense_attention(q, keys, values, None), precision)
