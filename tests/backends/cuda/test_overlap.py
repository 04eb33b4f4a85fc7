"""Kernels that start before the last has ended."""

import pytest
import torch

from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.tiny import POISON, tiny_model
from tests.backends.cuda.support import ON_GPU, cuda_backend

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper or later")
@pytest.mark.parametrize(("quantize", "rows"), [("none", 1), ("none", 3), ("linear4", 1)])
def test_overlapping_changes_no_bit_of_any_logit(quantize, rows):
    tokens = torch.randint(POISON, (rows, 1000), generator=torch.Generator().manual_seed(0))

    def logits(overlaps):
        backend = cuda_backend("bf16")
        backend.gpu.tuning = backend.gpu.tuning._replace(overlaps=overlaps)
        strategy = parse_strategy("paged").attach(tiny_model(backend, quantize, **WIDE), 1024, rows)
        sequences = [strategy.open() for _ in range(rows)]
        return torch.cat([strategy.step(sequences, column) for column in tokens.split(1, dim=1)])

    assert logits(overlaps=True).equal(logits(overlaps=False))
