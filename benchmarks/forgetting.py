"""What a fixed budget does to an endless text. Prints Markdown. Run nothing else meanwhile.

python -m benchmarks.forgetting TEXT_FILE [perplexity|endless_text|speed|endless_chat ...]
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import transformers

import kvchat
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic

from .running import VOCAB, choose, compare, header, ratio, row, smol

METHODS = ["streaming", "keydiff", "snapkv"]
SCORED = ["--depth", 1280, "-n", 256]


def with_budget(names: list[str], budget: int) -> list[str]:
    return [part for name in names for part in ("-s", f"{name}:budget={budget}")]


def ids_of(text: Path) -> list[int]:
    ids: list[int] = transformers.AutoTokenizer.from_pretrained(smol("360M"))(text.read_text()).input_ids
    return ids


def perplexity(text: Path) -> None:
    (ours,) = compare("--text", text, *SCORED, "-s", "paged")
    ids = torch.tensor(ids_of(text)[:1536])
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(smol("360M"), dtype=torch.float32)
        theirs = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 1279:-1], ids[1280:]).exp()
    header("What", "Result")
    row("Perplexity of `paged` against transformers'", f"{ours['perplexity']:.4f} against {theirs:.4f}")


def endless_text(text: Path) -> None:
    """The peer reads the 1,024 tokens that end with each hundred, anew."""
    ids = ids_of(text)
    fresh = kvchat.load(smol("360M"), max_batch=1).strategy
    sequence = fresh.open()
    surprise = 0.0
    for stop in range(18_100, 20_001, 100):
        fresh.truncate(sequence, 0)
        fresh.prefill([sequence], [ids[stop - 1025 : stop - 101]])
        logprobs = fresh.step([sequence], [ids[stop - 101 : stop - 1]])[0].log_softmax(-1)
        surprise -= float(logprobs[range(100), ids[stop - 100 : stop]].sum())
    window = math.exp(surprise / 2000)
    header("Tokens 18,000 to 20,000", "Perplexity", "Against a fresh window")
    row("A fresh window of 1,024", f"{window:.2f}", "")
    for each in compare("--text", text, "--depth", 18_000, "-n", 2000, *with_budget(METHODS, 1024)):
        row(f"`{each['strategy']}`", f"{each['perplexity']:.2f}", f"{each['perplexity'] / window:.3f}x")


def speed(_: Path) -> None:
    """256 steps have two evictions in them, which is their usual share."""
    loaded = kvchat.load(smol("360M"), max_batch=1).strategy

    def decoding(spec: str, depth: int) -> Callable[[], float]:
        contender = Contender.beside(loaded, spec, 1)
        workload = synthetic(VOCAB, 1, 256, depth)
        return lambda: 256 / contender.run(workload)[1]

    header("Decode", "Result")
    near = decoding("paged", 768)  # so that it never reads more than the budget
    for name in METHODS:
        far = decoding(f"{name}:budget=1024", 7000)
        ratio(f"`{name}:budget=1024` at depth 7,000 against `paged` up to 1,024", far, near, pairs=5)


def endless_chat(text: Path) -> None:
    """A turn's own tokens are those after the last prompt, less the reply that was cached as it was sampled."""
    sentences = [each for each in text.read_text().split(" . ") if 40 < len(each) < 200]
    header("200 turns at `-c 1024`", "Tokens", "Most computed by a turn", "Turns beyond their own", "Memory, MB")
    for name in METHODS:
        chat = kvchat.load(smol("360M"), strategy=name, context=1024, max_batch=1, draft="none").converse()
        computed = []
        memory = []
        excessive = 0
        earlier = 0
        for turn in range(1, 201):
            reply = chat.send(f"Say this more briefly: {sentences[turn]}", kvchat.Options(max_tokens=24, seed=turn))
            computed.append(len(reply.prompt_ids) - reply.cached_tokens)
            excessive += reply.cached_tokens < earlier
            earlier = len(reply.prompt_ids)
            if turn % 50 == 0:
                memory.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
        row(f"`{name}`", f"{earlier:,}", max(computed), excessive, ", ".join(memory))
        del chat


MEASURES = (perplexity, endless_text, speed, endless_chat)

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for measure in choose(MEASURES, sys.argv[2:], __doc__):
        measure(Path(sys.argv[1]))
