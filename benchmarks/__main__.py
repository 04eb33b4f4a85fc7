"""Prints the tables of docs/performance.md. Run nothing else meanwhile.

python -m benchmarks [360M|depth|135M|1.7B|gguf|transformers|features ...]

Parts of `features`: memory, first_run, start_up, batch, streams, stall, lookup, batch_lookup, draft_model, sampling,
contention.
"""

import sys

from kvchat.backends.native.backend import NativeBackend
from kvchat.system.machine import usable_cores

from . import features, paired
from .paired import Case
from .running import processor

ENGINES = ("llama.cpp", "ik_llama.cpp")
CASES = {
    "360M": [Case("360M", quantize, 0, ENGINES, rounds=5) for quantize in paired.PEER_FORMATS],
    "depth": [Case("360M", "q8", 4096, ENGINES)],
    "135M": [Case("135M", quantize, 0, ENGINES) for quantize in paired.PEER_FORMATS],
    "1.7B": [Case("1.7B", quantize, 0, ENGINES) for quantize in paired.PEER_FORMATS],
    "gguf": [Case(size, "none", 0, ENGINES, rounds=5, file_format="Q4_K_M") for size in ("360M", "1.7B")],
    "transformers": [Case("360M", "none", 0, ("transformers",))],
}

chosen = sys.argv[1:] or ["features", *CASES]
named_features = [measure.__name__ for measure in features.MEASURES if measure.__name__ in chosen]
if unknown := set(chosen) - {"features", *CASES, *named_features}:
    sys.exit(f"Unknown: {', '.join(unknown)}\n{__doc__}")
print(f"{processor()}; {NativeBackend(usable_cores()).describe()}")
if named_features or "features" in chosen:
    features.table(named_features)
if cases := [case for name in chosen for case in CASES.get(name, ())]:
    paired.table(cases)
