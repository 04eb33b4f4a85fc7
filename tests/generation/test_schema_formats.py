"""What a schema's `format` lets through, against Python's own parsers."""

import ipaddress
import json
import random
from datetime import date, datetime, time

import pytest
from llguidance import LLMatcher, LLTokenizer

import kvchat
from kvchat.generation.constraints.validate import require_enforceable
from tests.support import slow

PARSERS = {"date": date.fromisoformat, "time": time.fromisoformat, "date-time": datetime.fromisoformat}


def allowed_by(schema):
    grammar = require_enforceable(kvchat.Options(schema=schema)).answer
    start = LLMatcher(LLTokenizer("byte"), "\n".join([f"start: {grammar.start}", *grammar.lines]), log_level=0)

    def allows(value, write=json.dumps):
        matcher = start.deep_copy()
        ids = list(write(value).encode())
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return allows


def parses(name, text):
    try:
        (PARSERS | {"ipv6": ipaddress.IPv6Address})[name](text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("name", ["date-time", slow("date"), slow("time")])
def test_dates_and_times_are_allowed_exactly_when_they_exist(name):
    allows = allowed_by({"type": "string", "format": name})
    draw = random.Random(0)
    for _ in range(3000):
        year = draw.choice([0, 100 * draw.randrange(100), draw.randrange(10_000)])
        month, day = draw.choice([(2, 29), (draw.randrange(14), draw.randrange(33))])
        second = draw.choice([60, draw.randrange(60)])
        calendar = f"{year:04}-{month:02}-{day:02}"
        clock = f"{draw.randrange(24):02}:{draw.randrange(60):02}:{second:02}{draw.choice(['Z', '.5+01:00'])}"
        text = {"date": calendar, "time": clock, "date-time": f"{calendar}T{clock}"}[name]
        assert allows(text) == parses(name, text), text


def test_addresses_are_allowed_exactly_when_python_reads_them():
    allows = allowed_by({"type": "string", "format": "ipv6"})
    draw = random.Random(0)
    verdicts = set()
    for _ in range(3000):
        groups = draw.choices(["0", "aB12", "", "1.2.3.4", "12345"], [20, 20, 8, 2, 1], k=draw.randrange(3, 10))
        verdicts.add(is_valid := parses("ipv6", ":".join(groups)))
        assert allows(":".join(groups)) == is_valid, groups
    assert verdicts == {True, False}


def test_a_host_name_has_at_most_253_characters():
    allows = allowed_by({"type": "string", "format": "hostname"})
    assert allows("a." * 126 + "a") and not allows("a." * 126 + "ab")


def test_the_schema_s_own_keywords_still_hold():
    allows = allowed_by({"type": ["string", "null"], "format": "date", "pattern": "^20", "allOf": [{"pattern": "9$"}]})
    assert allows("2024-02-29") and allows(None)
    assert not any(map(allows, ["2023-02-29", "1924-02-29", "2024-02-28"]))
    assert allowed_by({"format": "time", "const": "23:59:60Z"})("23:59:60Z")


@pytest.mark.parametrize(("name", "pattern"), [("date", "-02-2"), ("date-time", "^0.0.-02-2"), ("time", "^23:59")])
def test_sampling_meets_no_dead_end(engine, name, pattern):
    schema = {"type": "string", "format": name, "pattern": pattern}
    options = kvchat.Options(schema=schema, temperature=9, min_p=0, seed=0, max_tokens=100)
    for reply in engine.complete_many(["hi"], options, samples=16):
        assert reply.finish_reason == "stop" and parses(name, json.loads(reply.text).upper()), reply.text


@pytest.mark.parametrize("bounds", [{"minLength": 32}, {"pattern": r"\.\d{6}", "maxLength": 40}])
def test_a_format_compiles_beside_lengths_and_patterns(bounds):
    assert allowed_by({"type": "string", "format": "date-time", **bounds})("2024-01-01T12:00:00.123456+01:00")


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"$ref": "#/components/a~1b%20c"}, "components": {"a/b c": {"format": "date"}}},
        {"items": [{"format": "date"}], "additionalItems": {"format": "date"}},
    ],
)
def test_a_format_holds_wherever_it_stands(schema):
    allows = allowed_by({"type": "array", **schema})
    good, bad = "2024-02-29", "2023-02-29"
    assert allows([good, good]) and not allows([bad, good]) and not allows([good, bad])
