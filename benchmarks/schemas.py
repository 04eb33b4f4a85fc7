"""Twenty JSON schemas that differ in what they use, each under what to ask for."""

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
