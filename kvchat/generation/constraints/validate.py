"""Decides how far a constraint can be enforced. What must be and cannot is refused, with the reason.

It needs no model. Some schemas hang or crash llguidance, so each is first tried in a child process.
"""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from kvchat.core.errors import UsageError
from kvchat.core.naming import argument, naming
from kvchat.generation.options import Options
from kvchat.text.notations import JSON, Notation
from kvchat.text.sandbox import GRAMMAR_SECONDS, grammar_tester
from kvchat.text.tools import name_of

from .lark import ANYTHING, UnenforceableError, either, quoted
from .output_spec import OutputSpec
from .schemas import Part, Schema, own_keywords
from .string_formats import FORMATS

if TYPE_CHECKING:
    from .json_grammar import JsonGrammar

MAX_CHARACTERS = 1_000_000
_SECONDS_FOR_ALL_TOOLS = 5 * GRAMMAR_SECONDS
_CHARACTERS_FOR_ALL_TOOLS = 1_000_000  # of grammar, which the engine compiles between two steps
_FAILURES = (ValueError, TimeoutError, RecursionError)  # a malformed address is a ValueError too
_ON_NUMBERS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NO_TEXT = "no text obeys it"


@dataclass(frozen=True)
class Enforcement:
    answer: "JsonGrammar | None"
    arguments: dict[str, "JsonGrammar"]  # by the tool's name
    enforced_tools: frozenset[str]  # the others take any object

    @property
    def grammars(self) -> list["JsonGrammar"]:
        return [*filter(None, [self.answer]), *self.arguments.values()]


def require_enforceable(options: Options, notation: Notation = JSON) -> Enforcement:
    """`notation` is that of the calls' arguments."""
    if len(json.dumps([options.schema, options.regex, options.choice], ensure_ascii=False)) > MAX_CHARACTERS:
        raise UsageError(f"The constraint is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    spec = OutputSpec(options)
    answer = None
    if options.schema is not None:
        with _refusing(argument("schema")):
            answer = _compiled(json.dumps(options.schema), JSON, False)
    elif spec.constrains_answer:
        with _refusing(argument("choice" if options.choice else "regex")):
            _require_sound(_problem_of(f"start: {pattern_rule(options)}"))
    schemas = tuple((name, json.dumps(schema)) for name, schema in spec.argument_schemas().items())
    strict = frozenset(name_of(tool) for tool in spec.tools if tool["function"].get("strict"))
    return Enforcement(answer, *_argument_grammars(schemas, strict, notation, spec.insists))


@lru_cache(maxsize=32)  # as a whole, so that a server's engine repeats nothing that was tried for it
def _argument_grammars(
    schemas: tuple[tuple[str, str], ...], strict: frozenset[str], notation: Notation, insists: bool
) -> tuple[dict[str, "JsonGrammar"], frozenset[str]]:
    """A tool that is not strict, and whose schema is not enforced, takes any object. Its calls are checked later.

    Unless the options insist, that is also so if enforcing it could change a value or hold up other replies.
    """
    deadline = time.monotonic() + _SECONDS_FOR_ALL_TOOLS
    lines: set[str] = set()
    grammars = {}
    unenforced = set()
    for name, text in schemas:
        grammar = None
        with _refusing(naming("the parameters of {} in {tools}", name)) if name in strict else suppress(*_FAILURES):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the tools take over {_SECONDS_FOR_ALL_TOOLS} s to compile")
            if insists or sum(map(len, lines)) < _CHARACTERS_FOR_ALL_TOOLS:
                grammar = _compiled(text, notation, not insists)
        if grammar is None or (grammar.gaps and not insists):
            unenforced.add(name)
            with _refusing(argument("tools")):
                grammar = _compiled('{"type": "object"}', notation, not insists)
        lines.update(grammar.lines)
        grammars[name] = grammar
    return grammars, frozenset(grammars.keys() - unenforced)


@contextmanager
def _refusing(culprit: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(naming("Cannot enforce {}: {}. Correct or remove that.", culprit, reason)) from None


def _require_sound(problem: str) -> None:
    if problem:
        raise UnenforceableError(problem)


@lru_cache(maxsize=256)
def _compiled(text: str, notation: Notation, allows_raw_breaks: bool) -> "JsonGrammar":
    from .json_grammar import JsonCompiler

    if len(text) > MAX_CHARACTERS:
        raise UnenforceableError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    schema = Schema(json.loads(text))
    left_out = _vet(schema.root) and _leave_out_branches(schema)
    _require_sound(_vet(schema.root))
    grammar = JsonCompiler(schema, notation, allows_raw_breaks).compile()
    _require_sound(_problem_of("\n".join([f"start: {grammar.start}", *grammar.lines])))
    if left_out:
        return replace(grammar, gaps=grammar.gaps | {f"a branch of an anyOf is left out ({left_out})"})
    return grammar


def _vet(root: Part) -> str:
    """What llguidance finds malformed or unsupported. It is not shown what only its own grammar could not take."""
    schema = Schema(json.loads(json.dumps(root)))
    for part in list(schema.parts(schema.root)):
        for keyword, value in list(part.items()):
            is_bound = keyword in _ON_NUMBERS and type(value) in (int, float)
            is_count = keyword in ("minProperties", "maxProperties") and type(value) is int and value >= 0
            if is_bound or is_count or (keyword == "format" and str(value) in FORMATS):
                del part[keyword]
            elif keyword in ("const", "enum"):
                part[keyword] = json.loads(json.dumps(value), parse_int=lambda _: 0, parse_float=lambda _: 0)
    return _problem_of(f"start: %json {json.dumps(schema.root | {'x-guidance': {}})}")


def _leave_out_branches(schema: Schema) -> str:
    """Removes each branch of an anyOf that cannot be enforced, while another remains. Returns why, if it did."""
    deadline = time.monotonic() + GRAMMAR_SECONDS

    def problem_in(branch: object) -> str:
        for part in schema.parts(branch):
            if time.monotonic() > deadline:
                raise TimeoutError
            own = {key: value for key, value in own_keywords(part).items() if key not in ("$defs", "definitions")}
            if (problem := _vet(own)) and not problem.startswith("Unsatisfiable"):
                return problem
        return ""

    reasons: list[str] = []
    with suppress(TimeoutError):
        for part in reversed(list(schema.parts(schema.root))):  # inner ones first, which may save an outer branch
            branches = part.get("anyOf")
            problems = list(map(problem_in, branches)) if isinstance(branches, list) else []
            if not all(problems):
                # False keeps the others' places, at which a $ref may point.
                part["anyOf"] = [not problem and branch for branch, problem in zip(part["anyOf"], problems)]
                reasons += filter(None, problems)
    return reasons[0] if reasons else ""


@lru_cache(maxsize=64)
def _problem_of(grammar: str) -> str:
    problem = grammar_tester.try_grammar(grammar)
    return problem and reason_of(problem)


def pattern_rule(options: Options) -> str:
    from llguidance import regex_to_lark

    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, 'dw')}/"  # \d and \w are ASCII, as in a schema
    return " | ".join(map(quoted, options.choice or ()))


def may_hold(definitions: Iterable[str], pattern: str, texts: list[str]) -> bool:
    """Whether something that matches a terminal's pattern may have any of `texts` in it. One trial serves them all."""
    holding = f"({pattern}) & ({ANYTHING} {either(map(quoted, texts))} {ANYTHING})"
    with suppress(TimeoutError):
        return _problem_of("\n".join(["start: HOLDING", f"HOLDING: {holding}", *definitions])) != _NO_TEXT
    return True


def reason_of(message: str) -> str:
    """One line of an error of llguidance's, without the grammar that it quotes. It reports errors only as text."""
    first, *others = message.split("\n")
    for line in others:
        if line.startswith("error: "):
            return f"in a pattern, {line.removeprefix('error: ')[:200]}"
    reason = first.partition("): ")[2] if first.startswith("at ") else first  # after its place in the grammar
    reason = reason.removeprefix("failed to compile JSON schema: ")
    reason = reason.replace("Unimplemented keys:", "unsupported keywords")
    if reason.startswith("oneOf"):
        return "the branches of a oneOf may overlap (anyOf is supported)"
    if "NoExtensionBias" in reason:
        return _NO_TEXT
    if reason.startswith("Resource"):
        return "a $ref points outside the schema"
    return reason[:200].rstrip(". ")
