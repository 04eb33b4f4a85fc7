"""How far each setting strays from transformers in float32, at a text's start and deep in it."""

import sys

import torch
import transformers
from torch import Tensor

import kvchat
from kvchat.cache.strategy import Strategy
from kvchat.diagnostics.workloads import first_tokens

from .page import Table
from .paired import weight_bytes

TABLE = Table("accuracy", ("Model", "`-q`", "Cache"), ("MB", "First 1,024", "Top-1", "At 4,096", "Decoded"))
SETTINGS = [
    ("none", "f16"),
    ("none", "f32"),
    ("none", "q8"),
    ("none", "q4"),
    ("q8", "f16"),
    ("q4", "f16"),
    ("q4", "q4"),
]
FIRST = 1024
DEPTH = 4096
DEEP = 256  # tokens that are scored after DEPTH


def reference_logits(model: str, ids: list[int], positions: list[int]) -> Tensor:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        output = reference(torch.tensor([ids]), logits_to_keep=torch.tensor(positions), use_cache=False)
    logits: Tensor = output.logits[0]
    return logits


def kl(reference: Tensor, logits: Tensor) -> float:
    """The mean over tokens. In float64, since float32's own rounding is as large as a 16-bit cache's error."""
    total = 0.0
    for expected, actual in zip(reference, logits, strict=True):
        exact = expected.double().log_softmax(-1)
        total += float(exact.exp() @ (exact - actual.double().log_softmax(-1)))
    return total / len(reference)


def scored_logits(cache: Strategy, ids: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Of the first tokens, of the deep ones, and of those again one at a time, since decoding has its own kernels."""
    sequence = cache.open()
    first = cache.step([sequence], [ids[:FIRST]])[0]
    cache.prefill([sequence], [ids[FIRST:DEPTH]])
    deep = cache.step([sequence], [ids[DEPTH:]])[0]
    cache.truncate(sequence, DEPTH)
    decoded = torch.cat([cache.step([sequence], [[token]])[0] for token in ids[DEPTH:]])
    return first.cpu(), deep.cpu(), decoded.cpu()


def record(label: str, model: str, text: str) -> None:
    ids = first_tokens(text, DEPTH + DEEP, transformers.AutoTokenizer.from_pretrained(model).encode)
    if len(ids) < DEPTH + DEEP:
        sys.exit(f"The text has {len(ids):,} tokens. Give --text one of at least {DEPTH + DEEP:,}.")
    positions = [*range(FIRST), *range(DEPTH, DEPTH + DEEP)]
    exact_first, exact_deep = reference_logits(model, ids, positions).split([FIRST, DEEP])
    for quantize, kv_dtype in SETTINGS:
        engine = kvchat.load(model, quantize=quantize, kv_dtype=kv_dtype, max_batch=1, draft="none")
        first, deep, decoded = scored_logits(engine.strategy, ids)
        top1 = (exact_first.argmax(-1) == first.argmax(-1)).float().mean()
        megabytes = weight_bytes(model, quantize) / 1e6
        at_start = (f"{kl(exact_first, first):.3g}", f"{top1:.1%}")
        at_depth = (f"{kl(exact_deep, logits):.3g}" for logits in (deep, decoded))
        TABLE.record(label, quantize, kv_dtype, f"{megabytes:.0f}", *at_start, *at_depth)
