"""The conformance suite, on a model that is split. Each rank runs main()."""

import gc
import sys
from unittest.mock import patch

import torch

from kvchat.backends.choose import choose_backend
from kvchat.diagnostics import bench, conformance, tiny
from kvchat.models.shard import Shard
from kvchat.parallel.group import joined
from kvchat.parallel.roles import Rank, SplitLlama
from kvchat_strategies.block_mask_sliced import BlockMaskSliced


def check_a_mask_for_each_head(model):
    from tests.support import random_ids, run_through  # it imports transformers, which takes seconds

    per_head = BlockMaskSliced(block_size=8, mask_mod=lambda batch, head, query, key: query - key <= 4 * head)
    caches = (per_head.attach(each, 40, 1, "f32") for each in (model, tiny.reference_model()))
    torch.testing.assert_close(*(run_through(each, random_ids(30, 60), 3) for each in caches), atol=2e-4, rtol=0)


def main(mode, name, strategy):
    group = joined()
    if name == "cuda":
        from kvchat.backends.cuda.backend import CudaBackend

        backend = CudaBackend(torch.device("cpu"), 1, "f32")  # in Triton's interpreter
    else:
        backend = choose_backend(name, "cpu", 1)

    def split(checkpoint, backend, quantize, calibration):
        shard = Shard(checkpoint.config, *((group.rank, group.ranks) if mode == "tensor" else ()))
        rank = Rank(group, mode, checkpoint, backend, quantize, shard)
        return rank.follow() if group.rank else SplitLlama(rank)

    with patch.object(tiny, "load_llama", split):
        model = tiny.tiny_model(backend)

    with patch.object(bench, "tiny_model", lambda backend, quantize: model):
        for check in [conformance.prefill_appends] if name == "cuda" else conformance.CHECKS:
            check(strategy, backend)

    if strategy == "block-mask-sliced":
        check_a_mask_for_each_head(model)

    gc.collect()
    assert model.describe().endswith("cache 0 B + 0 B + 0 B."), "caches that nobody uses are still held"
    with group:
        print("passed")
    sys.exit()
