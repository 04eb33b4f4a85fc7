"""What the benchmarks share: running kvchat as a user would, alternating pairs, and tables."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

Measure = TypeVar("Measure", bound=Callable[..., None])

KVCHAT = [sys.executable, "-m", "kvchat"]
BUILD_FOLDER = Path(__file__).parent.parent / "build"
GRANITE = "ibm-granite/granite-4.0-350m"
VOCAB = 30000  # random tokens have ids below this
PASSAGE = """\
The old lighthouse at Karn Point was built in 1874, after three ships were lost on the reef in a single winter. \
Its first keeper, Thomas Weir, lived there with his wife and four children, and kept a diary for thirty years. \
He wrote about the weather, the passing ships, and the birds that struck the lantern on foggy nights. Supplies came \
by boat once a month, when the sea allowed it, and the family grew potatoes and cabbages behind a stone wall.

In 1902 the oil lamp was replaced by a vapour burner, and the beam could then be seen from twenty miles away. \
A fog signal followed in 1911. During both wars the light was dimmed, and soldiers watched the channel from the \
gallery. Electricity reached the point in 1956, and with it came a telephone and a proper road from the village.

The last keeper left in 1988, when the station was automated. For ten years the cottages stood empty, until a group \
of neighbours raised the money to repair the roofs and open a small museum. Today visitors can climb the ninety steps, \
read the pages of the diary, and look out over the reef, where the sea still breaks white on the calmest of days. \
The museum is open from April to October, and the tea room sells cakes that are made in the village."""
TOPICS = (
    "a robot who learns to paint",
    "a fox in the city",
    "the last lighthouse keeper",
    "a lost letter",
    "a night train",
    "two rival bakers",
    "a garden on the moon",
    "an old violin",
)
STORIES = [f"Write a story about {topic}." for topic in TOPICS]


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def choose(measures: Sequence[Measure], names: list[str], usage: str | None) -> list[Measure]:
    """All, if none is named. They keep their own order, on which a figure of memory may depend."""
    if set(names) - {measure.__name__ for measure in measures}:
        sys.exit(usage)
    return [measure for measure in measures if not names or measure.__name__ in names]


def processor_facts() -> dict[str, str]:
    """Linux's, for the first core."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def processor() -> str:
    """Virtual machines often hide the model's name, but not its numbers."""
    facts = processor_facts()
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name


@contextmanager
def empty_home() -> Iterator[None]:
    """No saved chat, packed copy or quantised weights are there, and none are left behind."""
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, KVCHAT_HOME=home):
        yield


@dataclass
class Run:
    objects: list[dict[str, Any]]
    seconds: float
    peak_bytes: int


def run(command: list[object]) -> Run:
    started = time.perf_counter()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)  # unlike wait(), it gives the peak memory
        seconds = time.perf_counter() - started
        process.returncode = status  # or Popen would think that it still runs
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read().decode()}")
        objects = [json.loads(line) for line in out if line.startswith(b"{")]
    return Run(objects, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def kvchat(*arguments: object) -> Run:
    return run([*KVCHAT, *arguments, "--json"])


def compare(*arguments: object) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = kvchat("compare", *arguments).objects[0]["results"]
    return results


def row_line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header_lines(*cells: str) -> list[str]:
    return [row_line(*cells), "|---" * len(cells) + "|"]


def row(*cells: object) -> None:
    print(row_line(*cells), flush=True)


def header(*cells: str) -> None:
    print("", *header_lines(*cells), sep="\n")


def ratio(what: str, first: Callable[[], float], second: Callable[[], float], pairs: int = 3) -> None:
    """Prints the median of the pairs' ratios, and of each side's rates."""
    results = [(first(), second()) for _ in range(pairs)]
    first_rate, second_rate = map(statistics.median, zip(*results))
    quotient = statistics.median(one / other for one, other in results)
    row(what, f"**{quotient:.2f}x** ({first_rate:.1f} against {second_rate:.1f} tok/s)")
