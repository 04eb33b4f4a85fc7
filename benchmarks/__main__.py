"""Measures the named parts, or all, and writes their rows into docs/performance.md. Run nothing else meanwhile."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import depth, drafts, paired, quality, start_up
from .checkpoints import GEMMA4, GPT_OSS, GRANITE_MIXTURE, QWEN3_5, QWEN_MIXTURE
from .conversion import FEW_BITS
from .page import machine
from .paired import PEER_FORMATS, Case
from .running import GRANITE, smol

CASES = {
    **{f"360M/{quantize}": Case("360M", quantize, rounds=5) for quantize in PEER_FORMATS},
    "depth": Case("360M", "q8", depth=4096),
    "gguf/360M": Case("360M", rounds=5, file_format="Q4_K_M"),
    **{f"1.7B/{quantize}": Case("1.7B", quantize) for quantize in PEER_FORMATS},
    "1.7B-depth": Case("1.7B", "q8", depth=4096),
    "gguf/1.7B": Case("1.7B", rounds=5, file_format="Q4_K_M"),
    **{f"few-bits/{format}": Case("1.7B", file_format=format) for format in FEW_BITS},
    **{
        f"experts/{label.split()[0]}-{format}": Case(label, rounds=5, file_format=format)
        for label in (GRANITE_MIXTURE, QWEN_MIXTURE)
        for format in ("Q8_0", "Q4_K_M")
    },
    **{f"recurrent/{format}": Case(QWEN3_5, rounds=5, file_format=format) for format in ("Q8_0", "Q4_K_M")},
    **{f"gemma/{format}": Case(GEMMA4, rounds=5, file_format=format) for format in ("Q8_0", "Q4_K_M")},
    "gpt-oss": Case(GPT_OSS, rounds=5, file_format="MXFP4_MOE"),
    **{f"135M/{quantize}": Case("135M", quantize) for quantize in PEER_FORMATS},
}


def parts(text: str) -> dict[str, Callable[[], None]]:
    """In the order in which they run. Start-up is first, since Linux counts this process's size in a child's peak."""
    return {
        "start-up": start_up.record,
        **{name: partial(paired.record, case) for name, case in CASES.items()},
        "granite": partial(depth.record, GRANITE),
        **{f"drafts/{name}": partial(drafts.record, smol("360M"), task) for name, task in drafts.TASKS.items()},
        "accuracy/360M": partial(quality.record, "360M", smol("360M"), text),
        "accuracy/granite": partial(quality.record, "Granite", GRANITE, text),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"{', '.join(parts(''))}; or what precedes a slash")
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text on which accuracy is scored")
    arguments = parser.parse_intermixed_args()
    if arguments.text and not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file.")
    known = parts(arguments.text.read_text(encoding="utf-8") if arguments.text else "")
    chosen = set() if arguments.names else set(known)
    for name in arguments.names:
        named = {part for part in known if name in (part, part.partition("/")[0])}
        if not named:
            parser.error(f"No part is called {name}. There are: {', '.join(known)}.")
        chosen |= named
    if not arguments.text and any(part.startswith("accuracy") for part in chosen):
        parser.error("Accuracy needs --text FILE. Give it, or name only other parts.")

    print(machine())
    for part, measure in known.items():
        if part in chosen:
            print(f"\n{part}", flush=True)
            measure()


if __name__ == "__main__":
    main()
