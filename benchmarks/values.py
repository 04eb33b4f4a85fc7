"""Random JSON schemas, each with a value that obeys it, and the many ways to write that value."""

import json
import math
import random
import struct
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

Example = tuple[dict[str, Any], Any]  # a schema and a value

CHARACTERS = 'abcxyzABC0123456789e   -_./<&"\\\n\t\x00\x7féáßñ北京\u2028🦙😀'
FORMATTED = {
    "date": ["2024-02-29", "0001-12-31"],
    "time": ["23:59:59.123456789Z", "00:00:00+05:30"],
    "date-time": ["2024-02-29T12:00:00.5-08:00"],
    "duration": ["P1Y2M3DT4H5M6S", "PT36H", "P2W"],
    "email": ["a.b+c/d@example.org", '"a b"@example.org'],
    "hostname": ["1e100.net", "a-b.example"],
    "ipv4": ["192.168.0.255"],
    "ipv6": ["::1", "2001:db8::8a2e:370:7334", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:1e10"],
    "uri": ["https://example.org/a/b?c=1e5&d=%20#e", "urn:isbn:0451450523"],
}
PATTERNED = {
    r'^[^"]+$': ["a\\b/é", "🦙\n"],
    r"^[^\\]+$": ['a"b', "北京"],
    r"^[A-Z]{2}-\d{3,4}$": ["AB-1234"],
    r"^\d+e\d+$": ["123e4567", "1" * 30 + "e" + "9" * 9],
    r"é|^x|🦙$": ["caféx", "xy", "a🦙"],
    r"(?i)^(bogotá|málaga)$": ["Bogotá", "MÁLAGA"],
    r"^(/[a-z.]+)+/?$": ["/usr/lib.so/"],
    r"^[😀-🙏\s]*$": ["😀 🙏\t", ""],
    r"^.{2,3}$": ['"\\', "🦙🦙🦙"],
    r"(^|-)a{2}(-|$)": ["aa", "b-aa-c"],
}


class Examples:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def example(self, depth: int = 3) -> Example:
        kinds: list[Callable[[], Example]] = [self._string, self._string, self._number, self._integer, self._plain]
        if depth:
            nested = (self._object, self._object, self._object, self._array, self._combined, self._listed)
            kinds += [lambda kind=kind: kind(depth - 1) for kind in nested]
        return self.random.choice(kinds)()

    def _some(self, **keywords: Any) -> dict[str, Any]:
        return {keyword: value for keyword, value in keywords.items() if self.random.random() < 0.4}

    def _text(self) -> str:
        return "".join(self.random.choices(CHARACTERS, k=self.random.randrange(7)))

    def _plain(self) -> Example:
        return self.random.choice([{}, {"type": ["boolean", "null"]}]), self.random.choice([True, False, None])

    def _string(self) -> Example:
        choice = self.random.choice
        name = choice(list(FORMATTED))
        pattern = choice(list(PATTERNED))
        schema, value = choice(
            [
                ({}, self._text()),
                ({"format": name}, choice(FORMATTED[name])),
                ({"format": "uuid"}, str(uuid.UUID(int=self.random.getrandbits(128)))),
                ({"pattern": pattern}, choice(PATTERNED[pattern])),
            ]
        )
        lengths = self._some(minLength=max(len(value) - choice([0, 3]), 0), maxLength=len(value) + choice([0, 20]))
        return {"type": "string", **schema, **lengths}, value

    def _double(self) -> float:
        draw = self.random
        (any_double,) = struct.unpack("d", draw.randbytes(8))
        short = float(f"{draw.randrange(-999, 999)}e{draw.randrange(-30, 30)}")
        edge = draw.choice([0.0, 5e-324, 1.7976931348623157e308, 1.5e-300, 3e-5, 1.0])
        value = draw.choice([any_double, short, edge, draw.uniform(-100, 100), round(draw.uniform(-100, 100), 2)])
        return float(value) if math.isfinite(value) else 0.5

    def _number(self) -> Example:
        value = self._double()
        if self.random.random() < 0.2:
            step = self.random.choice([0.25, 0.5, 1.5])
            value = step * self.random.randrange(-999, 999)
            return {"type": "number", "multipleOf": step, **self._bounds(value, [0, value, value + 0.1, -300])}, value
        others = [0, self._double(), self._double(), math.nextafter(value, 0), value / 2, value]
        return {"type": "number", **self._bounds(value, others)}, value

    def _integer(self) -> Example:
        draw = self.random
        step = draw.choice([1, 1, 1, 5, 7, 100])
        value = step * draw.choice([draw.randrange(-20, 20), draw.randrange(10**6), draw.randrange(9) * 1000])
        if step == 1 and draw.random() < 0.3:
            value = draw.choice([2**63 - 1, draw.getrandbits(120), -(10**20)])
        others = [0, value - 1, value + 1, value * 3, value, draw.uniform(-50, 50)]
        return {"type": "integer", **self._bounds(value, others), **({"multipleOf": step} if step > 1 else {})}, value

    def _bounds(self, value: float, others: list[float]) -> dict[str, Any]:
        bounds = {}
        for bound in self.random.sample(others, self.random.randrange(4)):
            below = ["minimum"] * (bound <= value) + ["exclusiveMinimum"] * (bound < value)
            above = ["maximum"] * (bound >= value) + ["exclusiveMaximum"] * (bound > value)
            bounds[self.random.choice(below + above)] = bound
        return bounds

    def _object(self, depth: int) -> Example:
        draw = self.random
        members = {self._text(): self.example(depth) for _ in range(draw.randrange(5))}
        value = {name: each for name, (_, each) in members.items() if draw.random() < 0.8}
        schema: dict[str, Any] = {"type": "object", "properties": {name: own for name, (own, _) in members.items()}}
        schema["required"] = [name for name in value if draw.random() < 0.5]
        more, each = self.example(0)
        match draw.randrange(4):
            case 0:
                schema["additionalProperties"] = False
            case 1:
                schema |= self._some(additionalProperties=more)
                value |= {"more" + self._text(): each for _ in range(draw.randrange(3))}
            case 2:
                schema |= {"patternProperties": {"^k[é/1]$": more}, "additionalProperties": False}
                value |= {f"k{end}": each for end in draw.sample("é/1", draw.randrange(4))}
        return schema | self._some(minProperties=len(value), maxProperties=len(value) + draw.randrange(2)), value

    def _array(self, depth: int) -> Example:
        first = [self.example(depth) for _ in range(self.random.randrange(3))]
        rest, each = self.example(depth)
        value = [own for _, own in first] + [each] * self.random.randrange(3)
        schema = {"type": "array", "items": rest, **self._some(minItems=len(value), maxItems=len(value))}
        return schema | ({"prefixItems": [own for own, _ in first]} if first else {}), value

    def _combined(self, depth: int) -> Example:
        schema, value = self.example(depth)
        halves: list[dict[str, Any]] = [{}, {}]
        for keyword, own in schema.items():
            is_separable = keyword in ("type", "required", "pattern") or keyword.startswith(("m", "exclusive"))
            halves[is_separable][keyword] = own
        name = f"a{self.random.getrandbits(40)}"
        named = {"$defs": {name: {"$anchor": name, "allOf": [schema]}}, "$ref": f"#{name}"}
        return self.random.choice([{"anyOf": [self.example(depth)[0], schema]}, {"allOf": halves}, named]), value

    def _listed(self, depth: int) -> Example:
        value = self.example(depth)[1]
        return self.random.choice([{"const": value}, {"enum": [self.example(0)[1], value, self._text()]}]), value

    def spelled(self, value: Any) -> str:
        """With its keys in any order, and any escapes, exponents and white space."""
        draw = self.random
        if isinstance(value, dict):
            pairs = draw.sample(list(value.items()), len(value))
            return self._joined(
                "{}", [f"{self.spelled(k)}{self._space()}:{self._space()}{self.spelled(v)}" for k, v in pairs]
            )
        if isinstance(value, list):
            return self._joined("[]", list(map(self.spelled, value)))
        if isinstance(value, str):
            rate = draw.choice([0, 0.3, 1])
            return '"' + "".join(self._character(each, draw.random() < rate) for each in value) + '"'
        return self._numeral(value) if type(value) in (int, float) else json.dumps(value)

    def _space(self) -> str:
        return self.random.choice(["", "", "", " ", " ", "  ", "\t", "\n", "\r\n    ", " \n\n\t\t", "\n" + " " * 40])

    def _joined(self, brackets: str, items: list[str]) -> str:
        inside = ",".join(f"{self._space()}{item}{self._space()}" for item in items)
        return brackets[0] + (inside or self._space()) + brackets[1]

    def _character(self, character: str, is_escaped: bool) -> str:
        if not is_escaped:
            return json.dumps(character, ensure_ascii=False)[1:-1]
        if character == "/" and self.random.random() < 0.5:
            return r"\/"
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "".join("\\u" + self.random.choice([unit, unit.upper()]) for unit in units)

    def _numeral(self, value: float) -> str:
        exact = Decimal(repr(value))
        spellings = [repr(value)] * 2
        if isinstance(value, float) or abs(value) < 2**53:
            significant = exact.normalize()
            shifts = [0, 0, -1, 2]
            for shift in shifts:
                exponent = significant.adjusted() - shift
                written = self.random.choice([f"e{exponent}", f"E{exponent:+03}"])
                spellings.append(f"{significant.scaleb(-exponent):f}{written}")
            plain = f"{exact:f}"
            spellings.append(plain + ("0" if "." in plain else ".0"))
        return self.random.choice(spellings)
