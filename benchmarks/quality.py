"""How far quantisation strays from transformers in float32, over a text's first 1,024 tokens.

python -m benchmarks.quality TEXT_FILE [135M|360M|1.7B]
"""

import sys
from pathlib import Path

import torch
import transformers

import kvchat

from .running import header, row, smol

SETTINGS = [("none", "f16"), ("none", "q8"), ("q8", "f16"), ("q4", "f16")]


def main(text: str, size: str = "360M") -> None:
    ids = transformers.AutoTokenizer.from_pretrained(smol(size))(Path(text).read_text()[:8192]).input_ids[:1024]
    with torch.inference_mode():
        exact = transformers.AutoModelForCausalLM.from_pretrained(smol(size), dtype=torch.float32)
        p = exact(torch.tensor([ids])).logits[0].log_softmax(-1)
    del exact
    header("Weights", "Cache", "KL, nats", "Top-1 agreement")
    for quantize, kv_dtype in SETTINGS:
        cache = kvchat.load(smol(size), quantize=quantize, kv_dtype=kv_dtype, max_batch=1).strategy
        q = cache.step([cache.open()], [ids])[0].cpu().log_softmax(-1)
        kl = (p.exp() * (p - q)).sum(-1).mean()
        top1 = (p.argmax(-1) == q.argmax(-1)).float().mean()
        row(quantize, kv_dtype, f"{kl:.2g}", f"{top1:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
