"""kvchat and llama.cpp on the same GGUF files: token ids, accuracy, memory and start. `make bench ARGS=gguf` has speed.

python -m benchmarks.gguf_models TEXT_FILE [start|accuracy ...]
"""

import sys
from collections import Counter
from pathlib import Path
from statistics import median

import torch
import transformers
from torch import Tensor

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.models.load_weights import load_llama
from kvchat.system.machine import usable_cores
from kvchat_weights import open_checkpoint

from .conversion import gguf_file
from .quality import kl
from .running import KVCHAT, choose, empty_home, header, row, run, smol

FILES = {"360M": ["f16", "Q8_0", "Q4_0", "Q4_K_M"], "1.7B": ["Q4_K_M"]}
TOKENS = 1024


def file_of(size: str, format: str) -> Path:
    return gguf_file(smol(size), format, with_tokenizer=True)


def peer_logits(path: Path, ids: list[int], flash_attn: bool) -> Tensor:
    import llama_cpp

    threads = {"n_threads": usable_cores(), "n_threads_batch": usable_cores()}
    peer = llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, flash_attn=flash_attn, verbose=False, **threads)
    peer.eval(ids)
    return torch.tensor(peer.scores[: len(ids)])


def accuracy(text: str) -> None:
    """The peer gets the better of its two kinds of attention."""
    import llama_cpp

    header("Model", "File", "Token ids", "KL", "llama.cpp's", "Ratio", "Weights in memory")
    for size, formats in FILES.items():
        ids = kvchat.load(file_of(size, formats[0])).encode(text[:8192], raw=True)[:TOKENS]
        with torch.inference_mode():
            model = transformers.AutoModelForCausalLM.from_pretrained(smol(size), dtype=torch.float32)
            exact = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        del model
        for format in formats:
            path = file_of(size, format)
            engine = kvchat.load(path, strategy="streaming", max_batch=1)  # which takes a text of any length
            peer_ids = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)
            verdict = f"{len(peer_ids):,} equal" if engine.encode(text, raw=True) == peer_ids else "differ"
            ours = kl(exact, engine.strategy.step([engine.strategy.open()], [ids])[0])
            theirs = min(kl(exact, peer_logits(path, ids, flash_attn)) for flash_attn in (False, True))
            held = Counter[str]()
            load_llama(open_checkpoint(str(path)), choose_backend("native", None, 1), read=held)
            share = f"{held.total() / path.stat().st_size:.2f} of the file"
            row(size, format, verdict, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.3f}", share)


@empty_home()
def start(_: str) -> None:
    """From process start to exit, for one token. The first run stores a packed copy."""
    header("Model", "Weights", "First run", "Later runs", "Their peak memory")
    for size, formats in FILES.items():
        models = {"safetensors": smol(size)} | {format: str(file_of(size, format)) for format in formats}
        commands = [[*KVCHAT, "complete", "Hello", "-n", 1, "-m", model] for model in models.values()]
        firsts = [run(command) for command in commands]
        rounds = [[run(command) for command in commands] for _ in range(9)]
        for name, first, later in zip(models, firsts, zip(*rounds)):
            seconds = median(each.seconds for each in later)
            row(size, name, f"{first.seconds:.1f} s", f"{seconds:.2f} s", f"{later[0].peak_bytes / 1e6:,.0f} MB")


MEASURES = (start, accuracy)  # in this order, since Linux counts this process's size in a child's peak memory

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for measure in choose(MEASURES, sys.argv[2:], __doc__):
        measure(Path(sys.argv[1]).read_text())
