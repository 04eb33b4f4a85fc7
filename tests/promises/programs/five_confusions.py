"""The examples of docs/strategies.md at commit 40673a5. Do not adapt it to later changes."""

# ruff: noqa
import torch

import kvchat
from kvchat.plugin import Span

model = kvchat.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=512).strategy.model


def view(cache, *sequences):
    """What the latest token of each sequence reads."""
    return cache.select([Span(each, len(each) - 1, each.tokens[-1:]) for each in sequences], window=None)


from kvchat_strategies.static_masked import StaticMasked

cache = StaticMasked().attach(model, context=64)
text = cache.open()
before = cache.usage().reserved
for length in (1, 2, 3):
    cache.step([text], [[100]])
    assert view(cache, text).mask.shape == (1, 64) and view(cache, text).mask.sum() == length
assert cache.usage().reserved == before

cache.truncate(text, 0)
cache.prefill([text], [range(100, 148)])
cache.step([text], [[148]])
assert view(cache, text).mask[0].equal(torch.arange(64) <= 48)

cache = StaticMasked(align="right").attach(model, context=6, max_batch=2)
short, long = cache.open(), cache.open()
cache.prefill([short, long], [[100, 101], [100, 101, 102, 103]])
assert view(cache, short, long).mask.int().tolist() == [[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0]]
cache.step([short, long], [[7], [7]])
assert view(cache, short, long).mask.int().tolist() == [[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0]]

from kvchat_strategies.paged import Paged

cache = Paged(page_size=4).attach(model, context=64, max_batch=2)
first, second = cache.open(), cache.open()
cache.prefill([first, second], [range(100, 110), range(200, 210)])
pages = view(cache, first, second)
assert pages.table.tolist() == [[0, 1, 2], [3, 4, 5]]
assert pages.lengths.tolist() == [10, 10] and pages.lengths.dtype == torch.int32

from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from kvchat_strategies.block_mask_sliced import slice_block_mask


def prefix_mask(batch, head, query, key):
    return (key <= query) | (key < 150)


q, k, v = torch.randn(3, 1, 4, 512, 16)
for heads in (None, 4):
    mask = create_block_mask(prefix_mask, None, heads, 512, 512, device="cpu")
    one = flex_attention(q[:, :, 129:130], k, v, block_mask=slice_block_mask(mask, 129, 130))
    assert torch.allclose(one, flex_attention(q, k, v, block_mask=mask)[:, :, 129:130], atol=1e-5)
