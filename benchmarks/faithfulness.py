"""Whether a schema lets valid values through as they are written. It counts, and times nothing.

python -m benchmarks.faithfulness [masks | copies]
"""

import json
import logging
import sys
from typing import Any

from jsonschema import Draft202012Validator as Validator

import kvchat
from kvchat.generation.constraints.constraint import Constraint

from .running import GRANITE, header, row, smol
from .schemas import AWKWARD
from .values import Examples

REQUEST = "Repeat this JSON exactly, and write nothing else:\n"  # to a terser one, Granite mostly apologises


def constraint_of(engine: kvchat.Engine, **options: Any) -> Constraint:
    constraint = engine._frontend.request(engine.encode("hi"), kvchat.Options(**options)).constraint
    assert constraint
    return constraint


def gets_through(engine: kvchat.Engine, text: str, **options: Any) -> bool:
    """Whether each of the text's tokens is allowed in its turn, and then the end."""
    constraint = constraint_of(engine, **options)
    tokenizer = engine._frontend.prompter.tokenizer
    for token in tokenizer.encode(text):
        if constraint.is_complete or not constraint.allowed[token]:
            return False
        constraint.advance(token)
    return constraint.is_complete or all(constraint.allowed[token] for token in tokenizer.eos_ids)


def blocked(engine: kvchat.Engine, seeds: range) -> list[tuple[str, Any]]:
    """The generated texts that do not get through, each with its schema."""
    failures = []
    for seed in seeds:
        examples = Examples(seed)
        schema, value = examples.example()
        text = examples.spelled(value)
        Validator(schema, format_checker=Validator.FORMAT_CHECKER).validate(json.loads(text))
        if not gets_through(engine, text, schema=schema):
            failures.append((text, schema))
    return failures


def masks(count: int = 5000) -> None:
    for model in (smol("135M"), GRANITE):
        failures = blocked(kvchat.load(model, threads=1), range(count))
        row(f"{count:,} generated values, {model.partition('/')[2]}", f"{count - len(failures):,} get through")
        for text, schema in failures[:5]:
            print(f"{text!a} under {json.dumps(schema)}", file=sys.stderr)


def copies() -> None:
    engine = kvchat.load(GRANITE, threads=1)
    right = {"free": 0, "held": 0}
    changed = 0
    for text, schema in AWKWARD:
        is_right = {}
        for way in right:
            options = kvchat.Options(temperature=0, max_tokens=120, schema=schema if way == "held" else None)
            copy = engine.complete(REQUEST + text, options).answer
            is_right[way] = _value_in(copy) == json.loads(text)
            right[way] += is_right[way]
        if is_right["free"] and not is_right["held"]:
            changed += 1
            print(f"{text} became {copy}", file=sys.stderr)
    result = f"{right['free']} right without a schema, {right['held']} with; it changed {changed} that were right"
    row(f"Granite 4 copies {len(AWKWARD)} awkward values", result)


def _value_in(reply: str) -> Any:
    """Without a schema, the model may put words or a fence around it."""
    try:
        return json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
    except ValueError:
        return None


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # without a model's probabilities, every long number would get a notice
    header("What", "Result")
    for part in (masks, copies):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
