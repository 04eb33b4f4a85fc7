"""From a JSON schema to Lark rules that allow every valid value, however it is spelled and its keys are ordered.

llguidance's %json allows only some spellings of some values, so it only serves to vet a schema.
No grammar can keep an unnamed key from coming twice. `keys` does that.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import count
from typing import Any

import regex
from llguidance import LLMatcher, regex_to_lark

from kvchat.text.notations import Notation, Quoting
from kvchat.text.sandbox import GRAMMAR_SECONDS

from .json_members import KEY_BITS, MAX_COUNT, Members
from .json_multiples import MAX_FACTOR, has_multiple, multiples, plain_multiples
from .json_numbers import Bound, Numbers, factored, number_pattern
from .json_strings import Strings
from .lark import NOTHING, Terminals, UnenforceableError, either, fingerprint, quoted, repeated
from .schemas import Case, Part, Schema
from .string_formats import FORMATS, LONGEST_HOST_NAME

# With unbounded white space a small model can pad for ever.
SPACE = r"/[ \t]{1,16}|[ \t]{0,16}(\r?\n[ \t]{0,80}){1,2}/"
_MAX_DEPTH = 40  # of rules under way. A walk through many references would overflow the stack.


@dataclass(frozen=True)
class JsonGrammar:
    start: str
    lines: tuple[str, ...]
    lexemes: tuple[str, ...]  # with white space between them, they make up any value
    keys_may_run_out: bool  # it can reach a place where only a key that has been used fits
    gaps: frozenset[str]  # which valid values it does not allow


class JsonCompiler:
    def __init__(self, schema: Schema, notation: Notation, allows_raw_breaks: bool) -> None:
        self._notation = notation
        self._schema = schema
        self._prefix = f"json_{fingerprint(json.dumps(schema.root) + repr(notation))}"
        self._names = count()
        self._lines: list[str] = []
        self._terminals = Terminals()
        self._allows_raw_breaks = allows_raw_breaks
        self._space = self._terminals.add(SPACE) + "?"
        self._rules: dict[tuple[frozenset[frozenset[int]], Notation], str | None] = {}
        self._depth = 0
        self._postponed: list[tuple[list[Case], Notation]] = []
        self._lexemes: dict[str, None] = {}
        self._made_parts: list[Part] = []  # kept alive, since a part is known by its id
        self._keys_may_run_out = False
        self._gaps: set[str] = set()

    def compile(self) -> JsonGrammar:
        start = self._value([self._schema.root], self._notation)
        while self._postponed:
            self._define(*self._postponed.pop())
        if start is None:
            raise UnenforceableError("no value obeys it")
        terminals = [f"{name}: {body}" for body, name in self._terminals.names.items()]
        lines = (*self._lines, *terminals)
        return JsonGrammar(start, lines, tuple(self._lexemes), self._keys_may_run_out, frozenset(self._gaps))

    def _value(self, parts: Sequence[object], notation: Notation) -> str | None:
        """The name of a rule for what obeys all of `parts`, or None if nothing does."""
        cases = self._schema.cases(parts)
        if notation.bare and _string_may_hide_container(cases):
            self._gaps.add("an argument that may also be a restricted string may be kept from being a list or object")
        return self._any_of(cases, notation)

    def _any_of(self, cases: list[Case], notation: Notation) -> str | None:
        """Each case is compiled once, however many references lead to it."""
        key = _key_of(cases), notation
        if key not in self._rules:
            self._rules[key] = self._new_name()
            if self._depth < _MAX_DEPTH:
                self._define(cases, notation)
            else:
                self._postponed.append((cases, notation))
        return self._rules[key]

    def _define(self, cases: list[Case], notation: Notation) -> None:
        key = _key_of(cases), notation
        self._depth += 1
        is_one = len(key[0]) == 1
        ways = self._bodies(cases[0], notation) if is_one else (self._any_of([case], notation) for case in cases)
        bodies = dict.fromkeys(filter(None, ways))
        self._depth -= 1
        self._lines.append(f"{self._rules[key]}: {' | '.join(bodies) or NOTHING}")
        if not bodies:
            self._rules[key] = None

    def _new_name(self) -> str:
        self._terminals.require_time()
        return f"{self._prefix}_{next(self._names)}"

    def _lexeme(self, body: str) -> str:
        name = self._terminals.add(body)
        self._lexemes[name] = None
        return name

    def _sign(self, text: str) -> str:
        return text and self._lexeme(quoted(text))

    def _last_lexeme(self, body: str, notation: Notation) -> str:
        """Of a value that is no string. What ends a bare one is in the same lexeme, as it is in a string's."""
        bare = notation.bare
        return self._lexeme(f"({body}) {quoted(bare.padding)}? {quoted(bare.closing)}" if bare else body)

    def _quoted(self, quotings: Sequence[Quoting], contents: Callable[[Strings], Sequence[str]]) -> str:
        """A terminal for a string in any of these quotings."""
        ways = [Strings(self._terminals, quoting, self._allows_raw_breaks) for quoting in quotings]
        return " | ".join(strings.enclosed(*contents(strings)) for strings in ways)

    def _literal(self, quotings: Sequence[Quoting], *texts: str) -> str:
        return self._quoted(quotings, lambda strings: [either(strings.literal(text) or '""' for text in texts)])

    def _matching(self, quotings: Sequence[Quoting], *patterns: str, least: int = 0, most: int | None = None) -> str:
        def contents(strings: Strings) -> list[str]:
            length = [strings.of_length(least, most)] if least or most is not None else []
            return [*map(strings.matching, patterns), *length]

        return self._quoted(quotings, contents)

    def _constant(self, notation: Notation, *values: bool | None) -> str:
        words = (quoted(word) for word, value in notation.constants if value in values)
        return self._last_lexeme(" | ".join(words), notation)

    def _bodies(self, case: Case, notation: Notation) -> Iterator[str]:
        lists = [*_all(case, "enum"), *([value] for value in _all(case, "const"))]
        if not lists:
            yield from self._of_any_type(case, notation)
            return
        values = [value for value in lists[0] if self._is_listed(value, lists[1:], case)]
        texts = [value for value in values if isinstance(value, str)]
        if texts:  # as one lexeme, since there may be thousands
            yield self._lexeme(self._literal(notation.strings, *texts))
        for value in values:
            if isinstance(value, bool):
                yield from [self._constant(notation, value)] * _allows(case, "boolean")
            elif not isinstance(value, str):
                self._made_parts.append(_only(value))
                yield from self._of_any_type((*case, self._made_parts[-1]), notation)

    def _is_listed(self, value: object, lists: list[list[object]], case: Case) -> bool:
        """A text must also obey the other keywords. For any other value, its rule sees to that."""
        self._terminals.require_time()
        if isinstance(value, str) and not (_allows(case, "string") and _fits(value, case)):
            return False
        return all(any(_same(value, each) for each in own) for own in lists)

    def _of_any_type(self, case: Case, notation: Notation) -> Iterator[str]:
        if _allows(case, "null"):
            yield self._constant(notation, None)
        if _allows(case, "boolean"):
            yield self._constant(notation, True, False)
        if _allows(case, "integer"):
            yield from self._number(case, notation)
        if _allows(case, "string"):
            yield from self._string(case, notation)
        if _allows(case, "array"):
            yield from self._array(case, notation)
        if _allows(case, "object"):
            yield from self._object(case, notation)

    def _number(self, case: Case, notation: Notation) -> Iterator[str]:
        numbers = _numbers(case)
        # In draft 4, only a number with no point or exponent is an integer.
        is_plain = self._schema.is_draft_4 and not _allows(case, "number")
        if not has_multiple(numbers):
            return
        if numbers.step is None:
            yield self._last_lexeme(number_pattern(numbers, None), notation)
        elif factored(numbers.step)[0] <= MAX_FACTOR:
            pattern = multiples(numbers, self._terminals)
            yield self._last_lexeme(f"({pattern}) & /-?[0-9]+/" if is_plain else pattern, notation)
        else:
            self._gaps.add(f"a multiple of {float(numbers.step):g} can be written only plainly, with no exponent")
            self._lexeme("/[-.0-9]+/")
            end = self._last_lexeme('""', notation) if notation.bare else ""
            yield f"{plain_multiples(numbers)} {end}"

    def _string(self, case: Case, notation: Notation) -> Iterator[str]:
        least, most = _lengths(case)
        patterns = _patterns(case)
        if most is not None and least > most:
            return
        string = self._matching(notation.strings, *patterns, least=least, most=most)
        conditions = len(patterns) + bool(least or most is not None)
        if conditions < 2 or not _exclude_each_other(patterns, least, most):
            yield self._lexeme(string)

    def _array(self, case: Case, notation: Notation) -> Iterator[str]:
        least, most = _limits(case, "minItems", "maxItems")
        tuples = list(map(_tuple_of, case))
        length = max((len(first) for first, _ in tuples), default=0)
        items = []
        for place in range(length + 1):
            item = self._value([first[place] if place < len(first) else rest for first, rest in tuples], notation.inner)
            if item is None or place == most:
                most = place
                break
            items.append(f"{item} {self._space}")
        if most is not None and least > most:
            return
        comma = f"{self._sign(',')} {self._space}"
        following = ""
        if len(items) > length:
            more = None if most is None else most - len(items)
            following = repeated(f"({comma} {items[-1]})", max(least - len(items), 0), more)
        for place in reversed(range(len(items))):
            name = self._new_name()
            self._lines.append(f"{name}: {comma if place else ''} {items[place]} {following}")
            following = name + "?" * (place >= least)
        yield f"{self._sign('[')} {self._space} {following} {self._last_lexeme(quoted(']'), notation)}"

    def _object(self, case: Case, notation: Notation) -> Iterator[str]:
        required = dict.fromkeys(name for names in _all(case, "required") for name in names)
        names = required | dict.fromkeys(name for named in _all(case, "properties") for name in named)
        keys = {name: self._literal(notation.keys, name) for name in names}
        pairs = {name: self._pair(key, _schemas_of(name, case), notation) for name, key in keys.items()}
        if not all(pairs[name] for name in required):
            return
        optional = [pair for name, pair in pairs.items() if pair and name not in required]
        unnamed = self._unnamed_pairs(case, list(keys.values()), notation)
        least, most = _limits(case, "minProperties", "maxProperties")
        room = math.inf if unnamed else len(required) + len(optional)
        if max(least, len(required)) > min(room, math.inf if most is None else most):
            return
        if max(least, len(required)) > MAX_COUNT:
            raise UnenforceableError(f"an object needs over {MAX_COUNT:,} properties")
        fewest = max(least - len(required), 0)
        limit = None if most is None or most - len(required) > MAX_COUNT else most - len(required)
        self._keys_may_run_out |= len(required) + len(optional) > KEY_BITS
        members = Members([str(pairs[name]) for name in required], optional, unnamed, fewest, limit)
        opening, closing = notation.braces
        closing = self._last_lexeme(quoted(closing), notation) if closing else '""'
        comma = notation.comma and f"{self._sign(notation.comma)} {self._space}"
        first, rest = self._new_name(), self._new_name()
        self._lines.append(members.rule(first, "", rest, closing))
        self._lines.append(members.rule(rest, comma, rest, closing))
        yield f"{self._sign(opening)} {self._space_in(notation)} {first}::0x0"

    def _space_in(self, notation: Notation) -> str:
        """Without braces, white space around an argument could pass for a part of it."""
        return self._space if any(notation.braces) else ""

    def _pair(self, key: str, parts: Sequence[object], notation: Notation) -> str | None:
        value = self._value(parts, notation.inner)
        if value is None:
            return None
        name = self._new_name()
        pieces = filter(None, (self._lexeme(key), self._sign(notation.colon), value))
        self._lines.append(f"{name}: {' '.join(f'{piece} {self._space_in(notation)}' for piece in pieces)}")
        return name

    def _unnamed_pairs(self, case: Case, named_keys: list[str], notation: Notation) -> list[str]:
        """llguidance has checked that no key matches two patterns."""
        patterns = dict.fromkeys(pattern for each in _all(case, "patternProperties") for pattern in each)
        keys = {pattern: self._matching(notation.keys, pattern) for pattern in patterns}
        pairs = []
        for pattern, key in keys.items():
            parts = [part.get("patternProperties", {}).get(pattern, _additional(part)) for part in case]
            pairs.append(self._pair(_without(key, named_keys), parts, notation))
        any_key = _without(self._matching(notation.keys), [*named_keys, *keys.values()])
        pairs.append(self._pair(any_key, list(map(_additional, case)), notation))
        self._keys_may_run_out |= any(pairs) and not pairs[-1]
        return [pair for pair in pairs if pair]


def _key_of(cases: list[Case]) -> frozenset[frozenset[int]]:
    return frozenset(frozenset(map(id, case)) for case in cases)


def _all(case: Case, keyword: str) -> list[Any]:
    return [part[keyword] for part in case if keyword in part]


def _allows(case: Case, kind: str) -> bool:
    names = {"integer", "number"} if kind == "integer" else {kind}
    return all(names & set([types] if isinstance(types, str) else types) for types in _all(case, "type"))


def _limits(case: Case, lower: str, upper: str) -> tuple[int, int | None]:
    return max(_all(case, lower), default=0), min(_all(case, upper), default=None)


def _without(terminal: str, others: list[str]) -> str:
    return f"({terminal}) & ~{either(others)}" if others else terminal


def _string_may_hide_container(cases: list[Case]) -> bool:
    """The lexer never goes back. What it began as a bare string must end as one, and that may not take all of it."""
    free = [case for case in cases if not _all(case, "enum") and not _all(case, "const")]
    strings = [case for case in free if _allows(case, "string")]
    are_restricted = bool(strings) and all(_patterns(case) or _lengths(case) != (0, None) for case in strings)
    return are_restricted and any(_allows(case, kind) for case in free for kind in ("array", "object"))


def _only(value: object) -> Part:
    """A schema that only this value obeys."""
    if isinstance(value, dict):
        named = {name: {"const": each} for name, each in value.items()}
        return {"type": "object", "properties": named, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    if value is None:
        return {"type": "null"}
    return {"type": "integer" if isinstance(value, int) else "number", "minimum": value, "maximum": value}


def _same(value: Any, other: Any) -> bool:
    """As JSON, in which true is not 1."""
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(_same(each, other[name]) for name, each in value.items())
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_same, value, other))
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _numbers(case: Case) -> Numbers:
    steps = [abs(Fraction(repr(step))) for step in _all(case, "multipleOf")]
    if not all(steps):
        raise UnenforceableError("multipleOf is 0")
    if not _allows(case, "number"):
        steps.append(Fraction(1))
    lows = tuple(_bounds(case, "minimum", "exclusiveMinimum"))
    highs = tuple(_bounds(case, "maximum", "exclusiveMaximum"))
    return Numbers(lows, highs, reduce(_common_multiple, steps) if steps else None)


def _bounds(case: Case, inclusive: str, exclusive: str) -> Iterable[Bound]:
    for part in case:
        if inclusive in part:
            yield part[inclusive], part.get(exclusive) is True  # as draft 4 writes it
        if not isinstance(part.get(exclusive, False), bool):
            yield part[exclusive], True


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))


def _lengths(case: Case) -> tuple[int, int | None]:
    of_host = ({"maxLength": LONGEST_HOST_NAME},) if "hostname" in _all(case, "format") else ()
    return _limits(case + of_host, "minLength", "maxLength")


def _patterns(case: Case) -> list[str]:
    return list(dict.fromkeys(_all(case, "pattern") + [f"^{FORMATS[name]}$" for name in _all(case, "format")]))


def _exclude_each_other(patterns: list[str], least: int, most: int | None) -> bool:
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns], **lengths}
    return "Unsatisfiable" in LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(regex_to_lark(pattern, "dw"), text, regex.V1, timeout=GRAMMAR_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise UnenforceableError(f"in a pattern, {error}") from None


def _fits(text: str, case: Case) -> bool:
    """A format is not held against the values that are listed beside it."""
    formats = tuple(part for part in case if "enum" not in part and "const" not in part)
    least, most = _limits(case, "minLength", "maxLength")
    is_short = most is None or len(text) <= most
    return (
        least <= len(text)
        and is_short
        and all(_matches(pattern, text) for pattern in _all(case, "pattern") + _patterns(formats))
    )


def _tuple_of(part: Part) -> tuple[list[object], object]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _additional(part: Part) -> object:
    return part.get("additionalProperties", True)


def _schemas_of(name: str, case: Case) -> list[object]:
    schemas = []
    for part in case:
        own = [each for pattern, each in part.get("patternProperties", {}).items() if _matches(pattern, name)]
        if name in part.get("properties", {}):
            own.append(part["properties"][name])
        schemas += own or [_additional(part)]
    return schemas
