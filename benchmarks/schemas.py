"""Twenty JSON schemas that differ in what they use, each under what to ask for, and fifty awkward values."""

from typing import Any

TEXT = {"type": "string", "maxLength": 30}
WHOLE = {"type": "integer"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(items: Any, least: int = 0, most: int = 3) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def text(**keywords: Any) -> dict[str, Any]:
    return {"type": "string", **keywords}


SCHEMAS: dict[str, dict[str, Any]] = {
    "a person": record(name=text(), age=WHOLE),
    "a verdict": {"enum": ["guilty", "not guilty", None, 3]},
    "a temperature": {"type": "number", "minimum": -40.5, "exclusiveMaximum": 50},
    "a price in steps of five": {"type": "integer", "multipleOf": 5, "minimum": 10, "maximum": 995},
    "three colours": several(text(minLength=3, maxLength=10), 3, 3),
    "a point": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}], "items": False},
    "a meeting": record(day=text(format="date"), start=text(format="time"), created=text(format="date-time")),
    "a host": record(id=text(format="uuid"), address=text(format="ipv4")),
    "a licence plate": record(plate=text(pattern=r"^[A-Z]{2}-\d{3,4}$")),
    "a book, with optional fields": record(title=TEXT, year=WHOLE, read={"type": "boolean"}) | {"required": ["title"]},
    "a nickname or null": record(nickname={"type": ["string", "null"], "maxLength": 12}),
    "a shape": {"anyOf": [record(radius={"type": "number"}), record(width=WHOLE, height=WHOLE)]},
    "a pet": {"oneOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, tricks=TEXT)]},
    "a rating": {"allOf": [{"type": "integer", "minimum": 1}, {"maximum": 5}]},
    "an order": record(items=several({"$ref": "#/$defs/item"}, 1)) | {"$defs": {"item": record(name=TEXT, n=WHOLE)}},
    "a tree": record(label=TEXT, children=several({"$ref": "#"}, 0, 1)),
    "scores by player": {"type": "object", "additionalProperties": WHOLE, "maxProperties": 3},
    "headers": {"type": "object", "patternProperties": {"^x-[a-z]{1,5}$": TEXT}, "additionalProperties": False},
    "a greeting": record(**{"größe": {"const": '北京 🦙 "quoted"'}, "<|im_end|>": {"enum": ["a\nb", "\\"]}}),
    "anything": {"type": "object"},
}


def _each(key: str, schema: dict[str, Any], *values: str) -> list[tuple[str, dict[str, Any]]]:
    return [(f'{{"{key}": {value}}}', record(**{key: schema})) for value in values]


_UUID = '"123e4567-e89b-12d3-a456-426614174000"'
_PERSON = {"type": "object", "properties": {"name": text(), "age": WHOLE}}
# JSON texts that are hard to let through, each with a schema that it obeys.
AWKWARD = [
    *_each("id", text(format="uuid"), _UUID, '"550e8400-e29b-41d4-a716-446655440000"'),
    *_each("id", text(minLength=36), _UUID),
    *_each("id", text(pattern="^[0-9a-f-]{36}$"), _UUID),
    *_each("id", {"enum": [_UUID[1:-1], "123e56e7"]}, _UUID),
    *_each("serial", text(pattern=r"^\d{30}$"), '"123456789012345678901234567890"'),
    *_each("lr", {"type": "number", "minimum": 0}, "3e-5", "2.5E-4", "1e+3", "0.00003"),
    *_each("p", {"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "1.5e-300", "5e-8", "0.999", "1.0"),
    *_each("x", {"type": "number"}, "6.02214076e23", "-1.7976931348623157e308", "5e-324", f"0.{'0' * 24}67", "-0.0"),
    *_each("n", WHOLE, "9223372036854775807", "123456789012345678901234567890", "1e6", "42.0"),
    *_each("n", {"enum": [9007199254740993, 1]}, "9007199254740993"),
    *_each("price", {"type": "number", "multipleOf": 0.01}, "19.99", "0.07", "1.5e2"),
    *_each("size", {"type": "integer", "multipleOf": 5}, "2.5e3"),
    *_each("city", text(), '"Bogotá"', r'"Bogot\u00e1"', r'"M\u00E1laga"', '"北京"'),
    *_each("city", {"enum": ["Bogotá", "Boston"]}, r'"Bogot\u00e1"'),
    *_each("name", text(pattern="^[A-Za-zé]+$"), r'"Jos\u00e9"'),
    *_each("face", text(maxLength=1), r'"\ud83d\ude00"', '"😀"'),
    *_each("url", text(format="uri"), r'"https:\/\/example.org\/a"', r'"https://example.org/?a=1\u0026b=2"'),
    *_each("path", text(pattern='^[^"]+$'), r'"C:\\Users\\ada"'),
    *_each("quote", text(maxLength=12), r'"say \"hi\"\n"'),
    *_each("at", text(format="date-time"), '"2024-02-29T23:59:59.123456789+05:30"'),
    *_each("host", text(format="ipv6"), '"::ffff:192.0.2.1"', '"2001:db8::1e10"'),
    *_each("point", {"const": {"x": 1, "y": 2}}, '{"y": 2, "x": 1}'),
    *_each("scores", several({"type": "number", "maximum": 10}), "[1e-3, 9.5, -2E2]"),
    (r'{"gr\u00f6\u00dfe": 3}', record(größe=WHOLE)),
    ('{"age": 36, "name": "Ada"}', _PERSON),
    ('{"name": "Ada", "city": "London", "age": 36}', _PERSON),
    ('{"c": 3, "a": 1, "b": 2}', record(a=WHOLE, b=WHOLE, c=WHOLE)),
    ('{"x-b": 1, "id": 2}', {"properties": {"id": WHOLE}, "patternProperties": {"^x-": WHOLE}}),
]
