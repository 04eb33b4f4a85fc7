"""How far quantisation strays from transformers in float32, over a text's first 1,024 tokens.

python -m benchmarks.quality TEXT_FILE [135M|360M|1.7B]
"""

import sys
from pathlib import Path

import torch
import transformers
from torch import Tensor

import kvchat

from .paired import weight_bytes
from .running import header, row, smol

SETTINGS = [("none", "f16"), ("none", "q8"), ("q8", "f16"), ("q4", "f16")]


def kl(exact: Tensor, logits: Tensor) -> float:
    """In float64, since float32's own rounding is as large as a 16-bit cache's error. `exact` is log-probabilities."""
    return float((exact.exp() * (exact - logits.double().log_softmax(-1))).sum(-1).mean())


def main(text_file: str, size: str = "360M") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol(size))
    ids = tokenizer(Path(text_file).read_text()[:8192]).input_ids[:1024]
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(smol(size), dtype=torch.float32)
        exact = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    del model
    header("Weights", "Cache", "Size of weights", "KL, nats", "Top-1 agreement")
    for quantize, kv_dtype in SETTINGS:
        cache = kvchat.load(smol(size), quantize=quantize, kv_dtype=kv_dtype, max_batch=1).strategy
        logits = cache.step([cache.open()], [ids])[0].cpu()
        top1 = (exact.argmax(-1) == logits.argmax(-1)).float().mean()
        megabytes = weight_bytes(smol(size), quantize) / 1e6
        row(quantize, kv_dtype, f"{megabytes:.0f} MB", f"{kl(exact, logits):.2g}", f"{top1:.1%}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
