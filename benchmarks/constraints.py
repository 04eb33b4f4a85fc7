"""Whether constrained replies validate, and what the constraint costs.

python -m benchmarks.constraints
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from jsonschema import Draft202012Validator as Validator

import kvchat
from kvchat.generation.constraints.constraint import Constraint
from kvchat.generation.sampling import Sampler
from kvchat.text.sandbox import judge

from .running import GRANITE, header, processor, row, smol
from .schemas import SCHEMAS


def replies(engine: kvchat.Engine, samples: int, **options: Any) -> Iterator[tuple[kvchat.Completion, Any]]:
    for what, schema in SCHEMAS.items():
        chosen = kvchat.Options(schema=schema, seed=0, **options)
        for reply in engine.complete_many([f"Describe {what} in JSON."], chosen, samples=samples):
            if isinstance(reply, Exception):
                raise reply
            yield reply, schema


def validity() -> None:
    engine = kvchat.load(smol("135M"))
    for min_p in (0.05, 0):
        finished = 0
        valid = 0
        for reply, schema in replies(engine, 10, temperature=1.5, min_p=min_p, max_tokens=400):
            if reply.finish_reason == "stop":
                validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
                finished += 1
                valid += validator.is_valid(json.loads(reply.text))
        row(f"200 replies at temperature 1.5 and min-p {min_p}", f"{finished} finish in 400 tokens; {valid} validate")


@contextmanager
def time_in(*places: tuple[Any, str]) -> Iterator[list[float]]:
    """Times each call of these methods, since the noise between whole runs would hide the cost."""
    seconds: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def cost() -> None:
    for model, quantize in ((smol("135M"), "none"), (smol("135M"), "q4"), (smol("360M"), "q8"), (GRANITE, "none")):
        engine = kvchat.load(model, quantize=quantize, max_batch=1, draft="none")
        started = time.perf_counter()
        engine.complete("Hello", kvchat.Options(schema={"const": 1}))
        first_use = time.perf_counter() - started
        with time_in((Constraint, "advance"), (Sampler, "_scores")) as seconds, time_in((judge, "validate")) as checks:
            done = [reply for reply, _ in replies(engine, 2, max_tokens=100)]
        masking = (sum(seconds) - sum(checks)) / sum(len(reply.token_ids) for reply in done)
        step = (sum(reply.timings.decode_s for reply in done) - sum(checks)) / sum(
            len(reply.token_ids) - 1 for reply in done
        )
        row(
            f"Cost, {model.partition('/')[2]} at `-q {quantize}`",
            f"**{masking / (step - masking):.1%}** ({masking * 1e6:.0f} µs a token); {first_use:.1f} s at first use;"
            f" {sum(checks) / len(checks) * 1e3:.1f} ms to check a finished answer",
        )


if __name__ == "__main__":
    print(processor())
    header("What", "Result")
    cost()
    validity()
