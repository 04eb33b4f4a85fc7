"""Each type of cache deep in a context, by the method of paired.py. The caches take turns, over the same weights."""

from statistics import median

import kvchat
from kvchat.diagnostics.contender import Contender

from .page import Table
from .paired import OurSide, bandwidth, bandwidth_cell, weight_bytes
from .peers import DECODE, PREFILL

TABLE = Table("caches", ("Cache",), ("Prefill", "Decode", "Decode against f16", "Of bandwidth"))


def record(model: str, depth: int = 8192, rounds: int = 5) -> None:
    engine = kvchat.load(model, quantize="q8", context=depth + PREFILL + DECODE, max_batch=1, draft="none")
    sides = {
        kv_dtype: OurSide(Contender.beside(engine.strategy, "paged", 1, kv_dtype), depth)
        for kv_dtype in ("f16", "q8", "q4")
    }
    prefills: dict[str, list[float]] = {kv_dtype: [] for kv_dtype in sides}
    decodes: dict[str, list[float]] = {kv_dtype: [] for kv_dtype in sides}
    bandwidths = []
    for _ in range(rounds):
        for kv_dtype, side in sides.items():
            rates = side.measure()
            prefills[kv_dtype].append(rates["prefill_tok_s"])
            decodes[kv_dtype].append(rates["decode_tok_s"])
        bandwidths.append(bandwidth())
    for kv_dtype, side in sides.items():
        gain = median(rate / plain for rate, plain in zip(decodes[kv_dtype], decodes["f16"]))
        share = bandwidth_cell(weight_bytes(model, "q8") + side.cache_bytes(), decodes[kv_dtype], bandwidths)
        prefill = median(prefills[kv_dtype])
        TABLE.record(kv_dtype, f"{prefill:.0f}", f"{median(decodes[kv_dtype]):.1f}", f"{gain:.2f}x", share)
