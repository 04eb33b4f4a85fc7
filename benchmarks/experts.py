"""Mixtures of experts. `make bench ARGS=experts` has their speed.

python -m benchmarks.experts TEXT_FILE [memory] [quantising] [accuracy]
"""

import sys
from pathlib import Path

from kvchat.system.storage import cache_entries

from .checkpoints import GRANITE_MIXTURE, QWEN_MIXTURE, model_labelled, random_qwen
from .conversion import gguf_file
from .running import PASSAGE, choose, empty_home, header, kvchat, row, run

QUANTISE = """
import sys
from kvchat.models.quantization.model import QuantizedWeights
from kvchat.system.machine import usable_cores
from kvchat_weights import open_checkpoint
QuantizedWeights(open_checkpoint(sys.argv[1]), "q4", usable_cores()).take("model.embed_tokens.weight")
"""


def memory(text: str) -> None:
    """Of a first start, which packs the weights, and of a second. The cache is a few MB, and is left out."""
    header("Model", "Start", "Seconds", "Weights, MB", "Peak, MB", "Ratio")
    for label in (QWEN_MIXTURE, GRANITE_MIXTURE):
        path = gguf_file(model_labelled(label), "Q4_K_M", with_tokenizer=True)
        with empty_home():
            for start in ("first", "second"):
                done = kvchat("complete", PASSAGE * 2, "-m", path, "-n", 16, "--ignore-eos")
                (weights,) = (each.stat().st_size for each in cache_entries("packed"))
                megabytes = (f"{size / 1e6:.0f}" for size in (weights, done.peak_bytes))
                row(label, start, f"{done.seconds:.1f}", *megabytes, f"{done.peak_bytes / weights:.2f}")


def quantising(text: str) -> None:
    header("Layers", "Seconds", "Peak, MB")
    for layers in (1, 2, 4):
        run([sys.executable, "-c", f"from benchmarks.checkpoints import random_qwen; random_qwen({layers})"])
        with empty_home():
            done = run([sys.executable, "-c", QUANTISE, random_qwen(layers)])
        row(layers, f"{done.seconds:.0f}", f"{done.peak_bytes / 1e6:.0f}")


def accuracy(text: str) -> None:
    """Last, since Linux counts this process's size in a child's peak."""
    from kvchat import load

    from .gguf_models import TOKENS, peer_kl
    from .quality import kl, reference_logits

    model = model_labelled(GRANITE_MIXTURE)
    ids = load(model).encode(text[:8192], raw=True)[:TOKENS]
    exact = reference_logits(model, ids, list(range(len(ids))))

    def errors(source: str | Path, *settings: str) -> list[str]:
        quantize, kv_dtype, strategy = settings
        cache = load(
            source, strategy=strategy, quantize=quantize, kv_dtype=kv_dtype, context=TOKENS, max_batch=1
        ).strategy
        logits = cache.step([cache.open()], [ids])[0]
        return [f"{kl(exact, logits):.3g}", f"{(logits.log_softmax(-1) - exact.log_softmax(-1)).abs().max():.2g}"]

    header("Weights", "Cache", "Strategy", "KL", "Largest error", "llama.cpp's KL")
    for settings in [("none", "auto", each) for each in ("paged", "static-masked", "block-mask-sliced")]:
        row(*settings, *errors(model, *settings), "")
    row("none", "f16", "paged", *errors(model, "none", "f16", "paged"), "")
    for quantize, format in (("q8", "Q8_0"), ("q4", "Q4_K_M")):
        path = gguf_file(model, format, with_tokenizer=True)
        theirs = f"{peer_kl(path, ids, exact):.3g}"
        row(quantize, "auto", "paged", *errors(model, quantize, "auto", "paged"), theirs)
        row(format, "auto", "paged", *errors(path, "none", "auto", "paged"), theirs)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for measure in choose([memory, quantising, accuracy], sys.argv[2:], __doc__):
        measure(Path(sys.argv[1]).read_text())
