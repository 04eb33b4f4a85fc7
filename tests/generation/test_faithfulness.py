"""A schema lets every valid value through as it is written, and nothing else. jsonschema is the judge."""

import json
import math
import random
from decimal import Decimal

import jsonschema
import numpy as np
import pytest

import kvchat
from benchmarks.faithfulness import blocked, constraint_of, gets_through
from benchmarks.schemas import AWKWARD
from benchmarks.values import Examples
from kvchat import Options, UsageError
from kvchat.core.strict_json import parse_json
from kvchat.generation.constraints import validate
from kvchat.generation.constraints.check_answer import require_valid
from tests.generation.test_schema_formats import allowed_by
from tests.support import exhaustive, slow
from tests.tool_use import template_for, tool

WHOLE = {"type": "integer"}


@pytest.fixture(scope="module")
def shared(tiny):
    return kvchat.load(tiny, chat_template=template_for("hermes"))


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 40)), exhaustive(range(40, 600))], ids=len)
def test_generated_values_get_through(shared, seeds):
    assert blocked(shared, seeds) == []


def test_awkward_values_get_through(shared):
    assert [text for text, schema in AWKWARD if not gets_through(shared, text, schema=schema)] == []


def wander(engine, seed, **options):
    """A text of tokens drawn evenly from each mask, but for a liking for punctuation. None if it does not end."""
    draw = random.Random(seed)
    constraint = constraint_of(engine, **options)
    tokenizer = engine._frontend.prompter.tokenizer
    liked = tokenizer.encode('"') + tokenizer.encode(",") + tokenizer.encode("]") + tokenizer.encode("}")
    ids = []
    while not constraint.is_complete and not tokenizer.eos_ids & {*ids[-1:]}:
        if len(ids) > 600:
            return None
        favourites = [token for token in liked if constraint.allowed[token] and draw.random() < 0.4]
        ids.append(int(draw.choice(favourites or np.flatnonzero(constraint.allowed.as_bools()))))
        constraint.advance(ids[-1])
    return engine.decode([token for token in ids if token not in tokenizer.eos_ids])


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 40)), exhaustive(range(40, 600))], ids=len)
def test_whatever_the_masks_allow_is_valid_and_has_no_dead_end(shared, seeds):
    finished = 0
    for seed in seeds:
        schema, _ = Examples(seed).example()
        for text in filter(None, (wander(shared, walk, schema=schema) for walk in range(3))):
            jsonschema.validate(parse_json(text), schema)
            finished += 1
    assert finished > 2 * len(seeds)


@pytest.mark.slow
def test_a_number_is_allowed_exactly_when_it_is_valid():
    draw = random.Random(0)

    def number():
        return Decimal(draw.choice([draw.randrange(-30, 30), draw.randrange(-9999, 9999)])).scaleb(
            draw.randrange(-4, 3)
        )

    for step in (None, None, None, None, None, "1", "0.01", "100", "0.25", "7", "0.6"):
        low, high = sorted([number(), number()])
        high += 200
        schema = {"type": "number", "minimum": float(low), "exclusiveMaximum": float(high)}
        allows = allowed_by(schema | ({"multipleOf": json.loads(step)} if step else {}))
        for _ in range(400):
            value = draw.choice([0, low, high]) + draw.choice([0, number(), draw.randrange(-9, 9) * Decimal(step or 1)])
            value = Decimal(value).normalize()
            is_valid = low <= value < high and not (step and value % Decimal(step))
            for text in (f"{value:f}", f"{value:e}", f"{value:E}", f"{value * 1000:f}e-3"[: 99 * (not step)]):
                assert not text or allows(text, str) == is_valid, (text, schema, step)


def test_no_number_reads_as_infinity_or_rounds_across_a_bound():
    allows = allowed_by({"type": "number", "exclusiveMinimum": 0})
    for text in ("1e308", "2e308", "1.8e308", "17.9e307", "18e307", "1e-323", "1e-325", "0.0", "1" * 309, "2" * 309):
        assert allows(text, str) == (0 < float(text) < math.inf), text
    assert not allowed_by({"exclusiveMaximum": 1})("0." + "9" * 20, str)
    assert not allowed_by({"maximum": 2**63 - 1})("9.223372036854775807e18", str)


def test_an_object_may_have_many_keys_in_any_order(shared):
    names = [f"k{number}" for number in range(90)]
    schema = {"properties": dict.fromkeys(names, WHOLE), "required": names[:50], "additionalProperties": False}
    assert gets_through(shared, json.dumps(dict.fromkeys(reversed(names), 1)), schema=schema)
    assert not gets_through(shared, json.dumps(dict.fromkeys(names[:49] + names[50:], 1)), schema=schema)


@pytest.mark.parametrize(
    ("text", "schema"),
    [
        (r'"a\"b"', {"pattern": '^[^"]+$'}),
        (r'"a\\b"', {"pattern": r"^[^\\]+$"}),
        (r'"\ud83d"', {}),
        ('{"a": 1, "a": 2}', {"type": "object"}),
        (r'{"a": 1, "\u0061": "x"}', {"properties": {"a": WHOLE}, "additionalProperties": True}),
        (r'[{"é\n": {"b": "}"}, "\u00e9\u000a": 2}]', {}),
        ('{"": 1, "": 2}', {"minProperties": 2}),
    ],
)
def test_what_is_invalid_cannot_be_written(shared, parrot, text, schema):
    assert not gets_through(shared, text, schema=schema)
    reply = kvchat.load(parrot(text)).complete("hi", Options(schema=schema, temperature=0, max_tokens=1))
    assert reply.text != text


@pytest.mark.parametrize(
    "more",
    [
        {"properties": {"score": WHOLE}, "required": ["score"], "patternProperties": {"^score$": WHOLE}},
        {"patternProperties": {"^(a|z|ab|\n)$": WHOLE}},
    ],
)
def test_an_object_closes_when_its_keys_run_out(shared, more):
    schema = {"type": "object", "additionalProperties": False, **more}
    for seed in range(12):
        jsonschema.validate(parse_json(wander(shared, seed, schema=schema)), schema)


def test_an_escape_is_avoided_only_where_that_changes_nothing(shared):
    options = Options(schema={"enum": ["north", "xx\n", "xxy"]}, temperature=1, min_p=0, seed=0)
    texts = {reply.text for reply in shared.complete_many(["hi"], options, samples=30)}
    assert {text[-5:] for text in texts if json.loads(text) == "north"} == {'orth"'}
    constraint = constraint_of(shared, schema=options.schema)
    for character, is_discouraged in zip('"xx', (False, True, False)):
        constraint.advance(*shared._frontend.prompter.tokenizer.encode(character))
        assert bool(constraint.discouraged) == is_discouraged


def test_the_finished_answer_is_checked():
    require_valid("0.07", {"multipleOf": 0.01})
    with pytest.raises(UsageError, match=r"breaks `schema`: at '\$.a'"):
        require_valid('{"a": "x"}', {"properties": {"a": WHOLE}})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^[\w./-]+@[^\d\s]+$"}, '"a.b@c"', '"a.b@1"'),
        ({"pattern": r"^[\w-]+$", "enum": ["a-b", "a b"]}, '"a-b"', '"a b"'),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": False}, "0.5", "0"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"}, "42", "42.0"),
    ],
)
def test_the_masks_and_the_check_agree(shared, schema, good, bad):
    assert gets_through(shared, good, schema=schema) and not gets_through(shared, bad, schema=schema)
    with pytest.raises(UsageError, match="breaks"):
        require_valid(bad, schema)


@pytest.mark.slow
def test_a_union_may_refer_to_itself_from_many_places():
    nullable = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    kinds = [{"type": "object", "properties": {f"k{n}": nullable}, "required": [f"k{n}"]} for n in range(150)]
    allows = allowed_by({"anyOf": [WHOLE, *({**kind, "additionalProperties": False} for kind in kinds)]})
    assert allows({"k149": {"k3": 1}}) and not allows({"k149": {"k3": "x"}})


def test_a_trial_that_gave_no_verdict_is_repeated(monkeypatch):
    options = Options(schema={"const": "tried twice"})
    with monkeypatch.context() as patch:
        patch.setattr(validate.grammar_tester, "_ask", lambda request: None)
        with pytest.raises(UsageError, match="takes over"):
            validate.require_enforceable(options)
    assert validate.require_enforceable(options).answer


@pytest.mark.parametrize(
    ("text", "schema", "is_at_limit"),
    [
        ("0." + "1" * 40, {"type": "number"}, True),
        ("0.000001", {"type": "number"}, True),
        ("1" * 18, WHOLE, True),
        ("1" * 14 + ".5", {"multipleOf": 0.5}, True),
        ('"23:59:59Z"', {"format": "time"}, True),
        ("0.00001", {"type": "number"}, False),
        (f'"at 23:59:59 {"1" * 50}"', {"type": "string"}, False),
    ],
)
def test_a_value_that_a_limit_may_have_changed_is_named(shared, caplog, text, schema, is_at_limit):
    call = CALLS["hermes"].replace("ARGUMENTS", f'{{"a": {text}}}')
    for logprob in (-0.01, -5):
        constraint = constraint_of(shared, tools=[tool("pay", a=schema)])
        for token in shared._frontend.prompter.tokenizer.encode(call):
            constraint.advance(token, logprob)
        assert caplog.text.count("met a limit") == (is_at_limit and logprob == -5)


def test_a_branch_that_cannot_be_enforced_is_left_out_and_named(shared, caplog):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    schema = {"properties": {"a": {"anyOf": [{"type": "number"}, {"$ref": "#/$defs/text"}]}}, "$defs": {"text": text}}
    assert gets_through(shared, '{"a": 1.5}', schema=schema) and "look-around" in caplog.text
    assert not gets_through(shared, '{"a": "."}', schema=schema)


def test_a_step_that_takes_no_exponent_is_named(shared, caplog):
    assert gets_through(shared, "2048", schema={"multipleOf": 1024}) and "multiple of 1024" in caplog.text


def test_a_stop_string_that_cannot_occur_is_accepted(parrot):
    engine = kvchat.load(parrot('"a', "<|im_", "start|>", 'b"'))
    options = Options(schema={"type": "string"}, stop=["<|im_start|>", "<|im_end|>", "\nUser:"], temperature=0)
    assert engine.complete("hi", options).answer == '"a<|im_start|>b"'
    assert engine.complete("hi", Options(choice=["yes"], stop=["no", "\n"])).answer == "yes"


CALLS = {
    "hermes": '<tool_call>\n{"name": "pay", "arguments": ARGUMENTS}\n</tool_call>',
    "llama": '{"name": "pay", "parameters": ARGUMENTS}',
    "mistral list": '[TOOL_CALLS][{"name": "pay", "arguments": ARGUMENTS}]',
    "mistral named": "[TOOL_CALLS]pay[ARGS]ARGUMENTS",
}
PAY = {"type": "object", "properties": {"amount": WHOLE, "to": {"type": "string"}}, "required": ["amount", "to"]}


def paying(**more):
    return [{"type": "function", "function": {"name": "pay", "parameters": PAY | more}}]


@pytest.mark.parametrize("form", CALLS)
def test_a_forced_call_keeps_its_arguments_and_repeats_no_key(tiny, form):
    engine = kvchat.load(tiny, chat_template=template_for(form))
    good = CALLS[form].replace("ARGUMENTS", r'{"to": "Bogot\u00e1 \/", "note": {"to": 1}, "amount": 3e2}')
    for more in ({"tool_choice": "required"}, {"parallel_tool_calls": False}, {"schema": {"required": ["x"]}}):
        assert gets_through(engine, good, tools=paying(), **more)
        assert not gets_through(engine, good.replace('"to": 1', '"to": 1, "to": 2'), tools=paying(), **more)


def test_by_default_only_the_calls_are_held(shared):
    call = CALLS["hermes"].replace("ARGUMENTS", '{"amount": 1, "to": "a\tb"}')
    free = '{"a": 1, "a": 2} and a lone " '
    assert gets_through(shared, f"<think>{free}</think>{free}{call}\n{call} {free}{call} Done.", tools=paying())
    assert not gets_through(shared, free + call.replace("1", '"lots"'), tools=paying())
    mention = "I write calls within <tool_call></tool_call> tags, and <tool_call> is the first. "
    assert gets_through(shared, mention + call, tools=paying())
    assert not gets_through(shared, mention + call.replace("1", '"lots"'), tools=paying())


def test_by_default_a_tool_is_only_checked_if_enforcing_it_would_change_a_value(shared):
    tags = {"anyOf": [{"type": "array", "uniqueItems": True}, {"type": "null"}]}  # pydantic's set[str] | None
    call = CALLS["hermes"].replace("ARGUMENTS", '{"tags": ["a"]}')
    assert gets_through(shared, call, tools=[tool("pay", tags=tags)])


def test_by_default_tools_beyond_a_size_are_only_checked(shared, monkeypatch):
    monkeypatch.setattr(validate, "_CHARACTERS_FOR_ALL_TOOLS", 1)
    tools = [tool("refund", amount=WHOLE), tool("pay", amount=WHOLE)]
    call = CALLS["hermes"].replace("ARGUMENTS", '{"amount": "lots"}')
    assert gets_through(shared, call, tools=tools)
    assert not gets_through(shared, call.replace("pay", "refund"), tools=tools)
    assert not gets_through(shared, call, tools=tools, tool_choice="required")


@pytest.mark.parametrize(("form", "more"), [("llama", {}), ("hermes", {"not": {"required": ["x"]}})])
def test_a_call_that_was_not_enforced_is_checked(parrot, caplog, form, more):
    for arguments, is_valid in (('{"amount": "lots"}', False), ('{"amount": 1, "to": "Ada"}', True)):
        engine = kvchat.load(parrot(CALLS[form].replace("ARGUMENTS", arguments)), chat_template=template_for(form))
        caplog.clear()
        stream = engine.stream("hi", Options(tools=paying(**more), temperature=0))
        assert [call for delta in stream.deltas() for call in delta.tool_calls] == stream.completion.tool_calls
        assert len(stream.completion.tool_calls) == is_valid
        assert (arguments in stream.completion.answer) == caplog.text.count("breaks its schema") == (not is_valid)


def test_a_tool_with_a_malformed_schema_still_works(parrot, caplog):
    engine = kvchat.load(parrot(CALLS["hermes"].replace("ARGUMENTS", '{"a": 1}')), chat_template=template_for("hermes"))
    options = Options(tools=[tool("pay", a={"type": "float"})], tool_choice="required", temperature=0)
    assert engine.complete("hi", options).tool_calls[0].arguments == {"a": 1}
    assert "could not be checked in full" in caplog.text
