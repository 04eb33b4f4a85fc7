"""What a whole process costs: the time from its start to its exit, and its peak memory."""

import statistics
import sys
from importlib.util import find_spec

from kvchat.system.machine import usable_cores

from .conversion import gguf_file
from .page import Table
from .running import KVCHAT, PASSAGE, empty_home, row, run, smol

TABLE = Table("start-up", ("What",), ("Result",))
# Of the default model, SmolLM2-360M.
WEIGHT_BYTES = 723.6e6
CACHE_BYTES_PER_TOKEN = 40960


def seconds(*command: object) -> float:
    return run(list(command)).seconds


def llama_cpp_starts() -> dict[str, tuple[object, ...]]:
    """Its files have no tokenizer, so it is spared the loading of one."""
    if not find_spec("llama_cpp"):
        return {}
    program = (
        "import sys, llama_cpp\n"
        "model = llama_cpp.Llama(sys.argv[1], n_ctx=8192, n_threads=int(sys.argv[2]), verbose=False)\n"
        "print(next(model.generate([19556])))"
    )
    commands: dict[str, tuple[object, ...]] = {}
    for format in ("f16", "Q4_0"):
        path = gguf_file(smol("360M"), format)
        commands[f"One token from llama-cpp-python, {format}"] = (sys.executable, "-c", program, path, usable_cores())
    return commands


def start_up() -> None:
    """From process start to exit. Each round runs every command once."""
    commands: dict[str, tuple[object, ...]] = {"`kvchat --help`": (*KVCHAT, "--help")}
    for quantize in ("none", "q4"):
        flags = ("--raw", "-n", 1, "-q", quantize, "--draft", "none")
        commands[f"One token, `-q {quantize}`"] = (*KVCHAT, "complete", "Hello", *flags)
    commands |= llama_cpp_starts()
    for command in commands.values():
        seconds(*command)  # fills the caches
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(15)]
    for what, times in zip(commands, zip(*rounds)):
        TABLE.record(what, f"{statistics.median(times):.2f} s")


def first_run() -> None:
    """It stores the packed copy, and with -q it quantises first."""
    for size, quantize in (("360M", "none"), ("1.7B", "q8"), ("1.7B", "q4")):
        command: list[object] = [*KVCHAT, "complete", "Hi", "-n", 1, "-m", smol(size), "-q", quantize]
        with empty_home():
            first, *later = (run(command) for _ in range(4))
        typical = sorted(later, key=lambda each: each.seconds)[1]
        costs = [f"{each.seconds:.1f} s and {each.peak_bytes / 1e9:.1f} GB" for each in (first, typical)]
        row(f"The first run of {size} at `-q {quantize}`", ", then ".join(costs))


def memory() -> None:
    result = run([*KVCHAT, "complete", "--raw", PASSAGE * 4, "-n", 64, "--ignore-eos", "--draft", "none", "--json"])
    tokens = len(result.objects[0]["prompt_ids"] + result.objects[0]["token_ids"])
    rest = result.peak_bytes - WEIGHT_BYTES - tokens * CACHE_BYTES_PER_TOKEN
    total = f"{result.peak_bytes / 1e6:.0f} MB: weights + cache + {rest / 1e6:.0f} MB"
    TABLE.record(f"Peak memory, {tokens:,} tokens", total)


def record() -> None:
    start_up()  # it also stores the packed copy, which must not count as memory
    memory()
