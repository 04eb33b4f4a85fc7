"""Checks a back end's kernels against plain torch on the CPU, on a tiny model."""

import torch

from .backends.base import AnyBackend
from .backends.reference import TorchBackend
from .errors import ModelError
from .recompute import recompute
from .strategy import Strategy
from .tiny import POISON, tiny_model

TOLERANCES = {"f32": 2e-4, "f16": 0.05, "bf16": 0.4}  # of the tiny model's logits, which reach about 6


def compare_with_reference(backend: AnyBackend, strategy: Strategy) -> float:
    """A ragged prefill and two steps. Returns the largest difference in a logit."""
    texts = [[(7 * index + row) % POISON for index in range(length)] for row, length in enumerate((9, 140))]
    reference = tiny_model(TorchBackend(torch.device("cpu"), torch.get_num_threads()))
    expected = torch.stack([recompute(reference, text, outputs=3) for text in texts])

    attached = strategy.attach(tiny_model(backend), context=256, max_batch=2)
    sequences = [attached.open() for _ in texts]
    passes = [attached.prefill(sequences, [text[:-2] for text in texts])[:, None].cpu()]
    passes += [attached.step(sequences, [[text[index]] for text in texts]).cpu() for index in (-2, -1)]
    error = float((torch.cat(passes, dim=1) - expected).abs().max())
    if not error <= TOLERANCES[backend.kv_dtype]:
        raise ModelError(f"its logits differ from plain torch by {error:.2g}. Use --backend torch.")
    return error
