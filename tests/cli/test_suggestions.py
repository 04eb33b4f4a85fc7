"""A guess at what was meant is made only for a misspelling."""

from dataclasses import fields

import pytest

import kvchat
from kvchat.core.errors import suggestion

KNOWN = [*(each.name for each in fields(kvchat.Options)), "/undo", "/clear", "/model", "/system", "/load", "trip1"]


@pytest.mark.parametrize(
    "typed",
    ["min_tokens", "min-tokens", "/redo", "/search", "/delete", "/temp", "/unload", "top_a", "max_p", "trip2", "", "-"],
)
def test_another_word_gets_no_guess(typed):
    assert suggestion(typed, KNOWN, "none") == "none"


@pytest.mark.parametrize("name", ["temperature", "presence_penalty", "schema", "/model"])
def test_every_single_slip_is_recognised(name):
    for place in range(1, len(name) - 1):
        before, letter, after = name[:place], name[place], name[place + 1 :]
        slips = [after, f"z{after}", letter * 2 + after, after[0] + letter + after[1:]]
        for typed in (before + slip for slip in slips):
            assert suggestion(typed, KNOWN, "none") == f"Did you mean {name}?", typed


def test_case_and_punctuation_do_not_count_and_a_tie_gets_no_guess():
    assert suggestion("topK", KNOWN, "none") == "Did you mean top_k?"
    assert suggestion("lead", ["load", "read"], "none") == "none"


def test_flags_are_guessed_alike(cli):
    assert "--max-tokens" not in cli("complete", "--min-tokens", 3).err
    cli("complete", "--max-tokns", 3).assert_refused(2, "Did you mean --max-tokens?")
