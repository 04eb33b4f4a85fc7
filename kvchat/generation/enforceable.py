"""Refuses a constraint that llguidance cannot enforce, and says why."""

import re
from functools import lru_cache

from kvchat.core.errors import UsageError
from kvchat.text.sandbox import grammar_tester

from .demands import Demands

# With unbounded white space a small model can pad for ever. This also replaces a schema's own such settings.
from .grammar import pattern_rule, schema_rule
from .options import Options

MAX_CHARACTERS = 1_000_000


def require_enforceable(options: Options) -> None:
    """It needs no model. Some schemas hang or crash llguidance, so each is first tried in a child process."""
    demands = Demands(options)
    if not demands.needs_grammar:
        return
    rules = {
        f"the parameters of {name} in `tools`": schema_rule(each) for name, each in demands.argument_schemas().items()
    }
    if options.schema is not None:
        rules["`schema`"] = schema_rule(options.schema)
    elif demands.constrains_answer:
        rules["`choice`" if options.choice else "`regex`"] = pattern_rule(options)
    lines = [f"part_{number}: {rule}" for number, rule in enumerate(rules.values())]
    lines.append(f"start: {' | '.join(f'part_{number}' for number in range(len(rules)))}")
    grammar = "\n".join(lines)
    if len(grammar) > MAX_CHARACTERS:
        raise UsageError(f"The constraint is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    try:
        _try(grammar)
    except ValueError as error:
        # llguidance's message begins with the line at fault.
        line = re.match(r"at (\d+)", str(error))
        culprit = dict(enumerate(rules, 1)).get(int(line[1]) if line else 0, "the constraint")
        raise UsageError(f"Cannot enforce {culprit}: {reason_of(str(error))}. Correct or remove that.") from None


@lru_cache(maxsize=32)
def _try(grammar: str) -> None:
    if problem := grammar_tester.try_grammar(grammar):
        raise ValueError(problem)


def reason_of(message: str) -> str:
    """One line of an error of llguidance's, without the grammar that it quotes."""
    if regex_error := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"in a pattern, {regex_error[1][:200]}"
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.partition("\n")[0])
    reason = reason.replace("Unimplemented keys:", "unsupported keywords")
    if reason.startswith("oneOf"):
        return "the branches of a oneOf may overlap (anyOf is supported)"
    if "NoExtensionBias" in reason:
        return "no text obeys it"
    if reason.startswith("Resource"):
        return "a $ref points outside the schema"
    return reason[:200].rstrip(". ")
