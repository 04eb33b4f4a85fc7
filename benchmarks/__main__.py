"""Prints the tables of docs/performance.md. Run nothing else meanwhile.

python -m benchmarks [360M|depth|135M|1.7B|transformers|features [NAME ...]]
"""

import sys

from . import features, paired

CASES = {
    **{
        size: [(size, quantize, 0, "llama.cpp") for quantize in paired.PEER_FORMATS]
        for size in ("360M", "135M", "1.7B")
    },
    "depth": [("360M", "q8", 4096, "llama.cpp")],
    "transformers": [("360M", "none", 0, "transformers")],
}

chosen = sys.argv[1:] or ["features", *CASES]
if unknown := set(chosen) - {"features", *CASES, *(measure.__name__ for measure in features.MEASURES)}:
    sys.exit(f"Unknown: {', '.join(unknown)}\n{__doc__}")
if "features" in chosen:
    features.table([name for name in chosen if name != "features" and name not in CASES])
if cases := [case for name in chosen for case in CASES.get(name, ())]:
    paired.table(cases)
