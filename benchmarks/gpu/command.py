"""python3 benchmarks/gpu_check.py speed|sweep [SHAPE ...] [--only TEXT] [--seconds N]. Prints Markdown."""

import argparse
import sys

import torch

from benchmarks.running import header, row

from . import speed, sweep
from .models import ON_GPU, SHAPES, new_backend
from .supervisor import Failure, Row, measured
from .timing import bandwidth

TABLES = {"speed": (speed.COLUMNS, speed.rows), "sweep": (sweep.COLUMNS, sweep.rows)}
DEFAULT_SHAPES = {"speed": ["Llama-3.2-1B", "Llama-3.1-8B"], "sweep": ["Llama-3.1-8B"]}


def machine() -> list[str]:
    return [f"{new_backend().describe()}; reads {bandwidth() / 1e9:.0f} GB/s; torch {torch.__version__}"]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("shapes", nargs="*", help=", ".join(SHAPES))
    parser.add_argument("--only", default="", help="the rows whose labels contain this, such as 'paged q4'")
    parser.add_argument("--seconds", type=float, default=570, help="the time for all rows")
    arguments = parser.parse_args()
    shapes = arguments.shapes or DEFAULT_SHAPES[arguments.table]
    if unknown := set(shapes) - SHAPES.keys():
        parser.error(f"There is no shape {unknown.pop()}. Choose from {', '.join(SHAPES)}.")
    if not ON_GPU and shapes != ["tiny"]:
        sys.exit("torch sees no GPU, so there is nothing to measure. The shape `tiny` rehearses without one.")
    columns, all_rows = TABLES[arguments.table]
    rows = [each for each in all_rows(shapes) if arguments.only in " ".join(each.labels)]
    if not rows:
        parser.error(f"No row's labels contain {arguments.only!r}.")

    results = measured([Row((), machine), *rows], arguments.seconds)
    described = next(results)
    print(described if isinstance(described, Failure) else described[0])
    header(*columns)
    failures = 0
    for each, result in zip(rows, results, strict=True):
        failures += isinstance(result, Failure)
        blanks = [""] * (len(columns) - len(each.labels) - 1)
        row(*each.labels, *([*blanks, result] if isinstance(result, Failure) else result))
    return int(failures > 0)
