"""The peers' side of the benchmark. Each line on stdin asks for one timed run, which is answered in JSON.

python -m benchmarks.peers llama.cpp|ik_llama.cpp|transformers MODEL FORMAT DEPTH THREADS

llama.cpp's own quantiser makes their files from the same checkpoint. They map those, as they do by default, unless they
repack them. transformers runs without torch.compile.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product

from kvchat.diagnostics.workloads import Workload, synthetic

from .conversion import gguf_file
from .running import BUILD_FOLDER, VOCAB, processor_facts

PREFILL = 512
DECODE = 64
IK_LIBRARY_FOLDER = BUILD_FOLDER / "ik_llama.cpp/vendor/ik_llama.cpp/src"  # `make bench` builds it

Feed = Callable[[list[int], int], None]  # (tokens, their first position); what was cached from there on is dropped


def files_to_try(model: str, format: str) -> list[str]:
    """Where the processor multiplies bfloat16, a peer may be faster with that than with float16."""
    if model.endswith(".gguf"):
        return [model]
    has_bf16 = "avx512_bf16" in processor_facts().get("flags", "")
    formats = ["f16", "BF16"] if format == "f16" and has_bf16 else [format]
    return [str(gguf_file(model, each)) for each in formats]


def llama_cpp_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    import llama_cpp

    for path, flash_attn in product(files_to_try(model, format), (False, True)):
        settings = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attn}
        peer = llama_cpp.Llama(path, verbose=False, **settings)

        def feed(tokens: list[int], start: int, peer: llama_cpp.Llama = peer) -> None:
            peer.n_tokens = start
            peer.eval(tokens)

        yield feed


def ik_llama_cpp_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    libraries = sorted(IK_LIBRARY_FOLDER.glob("libllama.*"))
    if not libraries:  # its wheel has a library too, but not one that is built for this processor
        sys.exit("ik_llama.cpp is not built. Run `make bench`.")
    os.environ["IK_LLAMA_CPP_LIB_PATH"] = str(libraries[0])
    from ik_llama_cpp import _ctypes_api as ik
    from ik_llama_cpp._internals import make_batch_range

    ik.llama_backend_init()
    for path, repacks in product(files_to_try(model, format), (False, True)):
        model_settings = ik.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        model_settings.repack_tensors = repacks
        model_settings.use_mmap = not repacks
        settings = ik.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        peer = ik.llama_init_from_model(ik.llama_model_load_from_file(path.encode(), model_settings), settings)

        def feed(tokens: list[int], start: int, peer: int = peer) -> None:
            ik._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(peer), 0, start, -1)
            if ik.llama_decode(peer, make_batch_range(tokens, pos_start=start)):
                sys.exit("ik_llama.cpp failed to decode")

        yield feed


def transformers_variants(model: str, format: str, context: int, threads: int) -> Iterator[Feed]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    for dtype in ("float32", "bfloat16"):
        peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        cache = transformers.DynamicCache(config=peer.config)

        def feed(
            tokens: list[int], start: int, peer: torch.nn.Module = peer, cache: transformers.Cache = cache
        ) -> None:
            if surplus := cache.get_seq_length() - start:
                cache.crop(-surplus)
            peer(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)

        yield feed


def rates(feed: Feed, workload: Workload) -> tuple[float, float]:
    depth = len(workload.context[0])
    started = time.perf_counter()
    feed(workload.prompts[0], depth)
    prefilled = time.perf_counter()
    for position, token in enumerate(workload.steps[0], depth + PREFILL):
        feed([token], position)
    return PREFILL / (prefilled - started), DECODE / (time.perf_counter() - prefilled)


PEERS = {"llama.cpp": llama_cpp_variants, "ik_llama.cpp": ik_llama_cpp_variants, "transformers": transformers_variants}


def main(peer: str, model: str, format: str, depth: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a peer's own printing must not get among the answers
    variants = PEERS[peer]
    workload = synthetic(VOCAB, PREFILL, DECODE, int(depth))
    feeds = list(variants(model, format, int(depth) + PREFILL + DECODE, int(threads)))
    for feed in feeds:
        feed(workload.context[0] or workload.steps[0], 0)  # fills the context; without one, it only warms up
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        # The peer gets the better of its settings, for each figure separately.
        prefills, decodes = zip(*(rates(feed, workload) for feed in feeds))
        best = {"prefill_tok_s": max(prefills), "decode_tok_s": max(decodes)}
        print(json.dumps(best), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
