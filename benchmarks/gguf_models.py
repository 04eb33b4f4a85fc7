"""kvchat and llama.cpp on the same GGUF files: token ids, accuracy and memory. `make bench ARGS=gguf` has speed.

python -m benchmarks.gguf_models TEXT_FILE [SIZE ...]
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.models.load_weights import load_llama
from kvchat.system.machine import usable_cores
from kvchat_weights import open_checkpoint

from .conversion import FEW_BITS, gguf_file
from .quality import kl, reference_logits
from .running import header, row, smol

FILES = {"360M": ["f16", "Q8_0", "Q4_0", "Q4_K_M"], "1.7B": ["Q4_K_M", *FEW_BITS]}
TOKENS = 1024


def file_of(size: str, format: str) -> Path:
    return gguf_file(smol(size), format, with_tokenizer=True)


def peer_kl(path: Path, ids: list[int], exact: Tensor) -> float:
    """The peer gets the better of its two kinds of attention."""
    return min(kl(exact, peer_logits(path, ids, flash_attn)) for flash_attn in (False, True))


def peer_logits(path: Path, ids: list[int], flash_attn: bool) -> Tensor:
    import llama_cpp

    threads = {"n_threads": usable_cores(), "n_threads_batch": usable_cores()}
    peer = llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, flash_attn=flash_attn, verbose=False, **threads)
    peer.eval(ids)
    return torch.tensor(peer.scores[: len(ids)])


def accuracy(text: str, sizes: list[str]) -> None:
    import llama_cpp

    header("Model", "File", "Token ids", "KL", "llama.cpp's", "Ratio", "Weights in memory")
    for size in sizes:
        formats = FILES[size]
        ids = kvchat.load(file_of(size, formats[0])).encode(text[:8192], raw=True)[:TOKENS]
        exact = reference_logits(smol(size), ids, list(range(len(ids))))
        for format in formats:
            path = file_of(size, format)
            engine = kvchat.load(path, strategy="streaming", max_batch=1)  # which takes a text of any length
            peer_ids = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)
            verdict = f"{len(peer_ids):,} equal" if engine.encode(text, raw=True) == peer_ids else "differ"
            ours = kl(exact, engine.strategy.step([engine.strategy.open()], [ids])[0])
            theirs = peer_kl(path, ids, exact)
            held = Counter[str]()
            load_llama(open_checkpoint(str(path)), choose_backend("native", None, 1), read=held)
            share = f"{held.total() / path.stat().st_size:.2f} of the file"
            row(size, format, verdict, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.3f}", share)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not FILES.keys() >= set(sys.argv[2:]):
        sys.exit(__doc__)
    accuracy(Path(sys.argv[1]).read_text(), sys.argv[2:] or list(FILES))
