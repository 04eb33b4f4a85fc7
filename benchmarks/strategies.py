"""What each strategy is for, measured. Prints Markdown.

python -m benchmarks.strategies
"""

import tempfile
from pathlib import Path

from .running import compare, header, kvchat, row, smol


def shared_prefix() -> None:
    workload = ["--batch-size", 16, "--shared-prefix", 1000, "--prompt-tokens", 20, "-n", 4, "-c", 1024]
    paged, static = compare("-s", "paged", "-s", "static-masked", "--repeats", 1, *workload)
    used, wait = (paged[key] / static[key] for key in ("kv_used_bytes", "ttft_s"))
    row(
        "16 prompts that share 1,000 tokens, `paged` against `static-masked`",
        f"{used:.3f} of the bytes; {wait:.3f} of the prefill ({paged['ttft_s']:.1f} s, {static['ttft_s']:.1f} s)",
    )


def page_waste() -> None:
    (paged,) = compare("-s", "paged", "--prompt-tokens", 999, "-n", 1, "--repeats", 1)
    row("`paged`, reserved but empty at 1,000 tokens", f"{1 - paged['kv_used_bytes'] / paged['kv_reserved_bytes']:.1%}")


def window() -> None:
    near, far = (
        each["decode_tok_s"]
        for each in compare("-s", "block-mask-sliced:window=512,sinks=4", "--sweep", "512,7000", "--repeats", 7)
    )
    row("`window=512,sinks=4`, decode at depth 7,000 against 512", f"{far / near:.2f}x ({far:.1f}, {near:.1f} tok/s)")


def long_batch(context: int) -> None:
    """The pool, of `max_batch` contexts, bounds the pages that are kept."""
    runs = []
    for count in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder, "prompts.txt")
            prompts.write_text("".join(f"What is {n} + 1?\n" for n in range(count)))
            flags = ["-n", 8, "--seed", 0, "-c", context, "--draft", "none"]
            runs.append(kvchat("complete", "-m", smol("135M"), "--batch", prompts, *flags))
    few, many = runs
    row(
        f"A batch of 2,000 short prompts against 200 (135M, `-c {context}`)",
        f"{many.seconds / few.seconds:.1f}x the time ({many.seconds:.0f} s, {few.seconds:.0f} s); "
        f"peak memory {many.peak_bytes / 1e6:.0f} MB against {few.peak_bytes / 1e6:.0f} MB",
    )


if __name__ == "__main__":
    header("Workload", "Result")
    shared_prefix()
    page_waste()
    window()
    long_batch(context=8192)
    long_batch(context=256)
