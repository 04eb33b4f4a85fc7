"""The sandbox's process: one JSON request a line, one JSON answer a line. It imports nothing of kvchat.

It renders chat templates in transformers' Jinja dialect. Jinja's sandbox keeps a template from Python, but not from
looping for ever or filling memory. It also tries grammars, some of which hang llguidance or overflow its stack,
and validates JSON against schemas, whose patterns may take for ever.
"""

import faulthandler
import importlib
import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_LIMIT = 1 << 30
STACK_LIMIT = 2 << 20


class RejectedError(Exception):
    """The template itself refused these messages."""


class GenerationTag(Extension):
    """{% generation %} marks text for training; here it changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print nothing and carry on."""
        raise jinja2.exceptions.SecurityError(f"it reaches for the attribute {attribute!r}")


def reject(message: str) -> NoReturn:
    raise RejectedError(message)


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(maxsize=4)
def compiled(source: str) -> jinja2.Template:
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=reject, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)


def render(request: dict[str, Any]) -> dict[str, str]:
    try:
        text = compiled(request["source"]).render(request["variables"])
    except RejectedError as error:
        return {"rejected": str(error)[:200]}
    except jinja2.TemplateSyntaxError as error:
        return {"broken": f"{type(error).__name__} in line {error.lineno}: {error.message}"[:200]}
    except Exception as error:
        return {"broken": f"{type(error).__name__}: {error}"[:200]}
    return {"text": text} if len(text) <= request["longest"] else {"broken": f"it wrote {len(text)} characters"}


def try_grammar(request: dict[str, Any]) -> dict[str, str]:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    matcher = LLMatcher(
        LLTokenizer("byte"), request["grammar"], log_level=0, limits=LLParserLimits(**request["limits"])
    )
    matcher.compute_bitmask()
    return {"problem": matcher.get_error()}


def validate(request: dict[str, Any]) -> dict[str, str]:
    import jsonschema
    import referencing
    import regex
    from llguidance import regex_to_lark

    verdict = {}

    def matching(_: Any, pattern: str, value: Any, part: Any) -> Iterator[Exception]:
        """In the grammar's dialect, which is not Python's."""
        if isinstance(value, str) and not regex.search(regex_to_lark(pattern, "dw"), value):
            yield jsonschema.ValidationError(f"{value!r:.60} does not match {pattern!r}")

    def formatted(_: Any, name: str, value: Any, part: Any) -> Iterator[Exception]:
        pattern = None if "enum" in part or "const" in part else request["formats"].get(name)
        if pattern and isinstance(value, str) and not regex.fullmatch(pattern, value):
            yield jsonschema.ValidationError(f"{value!r:.60} is no {name}")

    def multiple(_: Any, step: float, value: Any, part: Any) -> Iterator[Exception]:
        """In decimals: as doubles, 0.07 is no multiple of 0.01."""
        if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):
            yield jsonschema.ValidationError(f"{value!r:.60} is no multiple of {step}")

    def tolerant(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
        """A keyword that is malformed must not hide a flaw that another finds."""

        def checked(*arguments: Any) -> Iterator[Exception]:
            try:
                yield from check(*arguments) or ()
            except Exception:
                verdict["unchecked"] = f"the schema's {keyword} is malformed or not supported"

        return checked

    schema = request["schema"]
    draft = jsonschema.validators.validator_for(
        {"$schema": str(schema.get("$schema"))}, jsonschema.Draft202012Validator
    )
    checks = draft.VALIDATORS | {"pattern": matching, "format": formatted, "multipleOf": multiple}
    judge = jsonschema.validators.extend(draft, {keyword: tolerant(keyword, each) for keyword, each in checks.items()})
    schema.pop("$schema", None)  # a $ref to the root would bring back jsonschema's own checks
    # With an empty registry, no $ref is fetched.
    errors = judge(schema, registry=referencing.Registry()).iter_errors(json.loads(request["json"]))
    error = next(errors, None)
    return {"flaw": f"at {error.json_path!a:.60}, {error.message:.200}"} if error else verdict


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows it shares the console, and so gets Ctrl-C
    if sys.platform != "win32":
        import resource

        # With a small stack, a grammar that passes here has room to spare in kvchat's own process.
        limits = {resource.RLIMIT_AS: MEMORY_LIMIT, resource.RLIMIT_STACK: STACK_LIMIT, resource.RLIMIT_CORE: 0}
        for kind, limit in limits.items():
            with suppress(ValueError, OSError):  # already lower, or macOS
                resource.setrlimit(kind, (limit, limit))
    for module in sys.argv[1:]:
        importlib.import_module(module)
    for line in sys.stdin:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # fires even inside one long C call
        job = try_grammar if "grammar" in request else validate if "json" in request else render
        print(json.dumps(job(request)), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
