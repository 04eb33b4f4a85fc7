"""A batch's shared instruction and per-line options, and --input-first."""

import json

import pytest

import kvchat


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(("flags", "expected"), [([], "do it\n\nthe text"), (["--input-first"], "the text\n\ndo it")])
def test_the_instruction_joins_each_prompt_as_it_joins_piped_text(cli, engine, tmp_path, flags, expected):
    (text := tmp_path / "text").write_text("the text\n")
    (instruction := tmp_path / "instruction").write_text("do it\n")
    earlier = [user("before"), {"role": "assistant", "content": "fine"}]
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "text"}]
    batch = lines({"prompt": "the text"}, {"messages": [user(parts)]}, {"messages": [*earlier, user("the text")]})

    def prompts(*arguments, stdin=""):
        outcome = cli("complete", "-n", 1, "--json", *flags, *arguments, stdin=stdin)
        return [row["prompt_ids"] for row in outcome.objects]

    one = [engine.encode(expected)]
    assert prompts("do it", stdin="the text") == one
    assert prompts("do it", "--batch", text) == prompts("-f", instruction, "--batch", text) == one
    assert prompts("do it", "--batch", "-", stdin=batch) == [*one, *one, engine.encode([*earlier, user(expected)])]


def test_an_instruction_hides_no_bad_line(cli):
    bad = [{"prompt": " "}, {"prompt": 3}, {"messages": [{"role": "system", "content": "x"}]}, {"messages": [user(3)]}]
    outcome = cli("complete", "do it", "--batch", "-", "-n", 1, stdin=lines(*bad, {"prompt": "hi"}))
    assert outcome.status == 2 and ["error" in row for row in outcome.objects] == [True] * 4 + [False]
    cli("complete", " ", "--batch", "-", stdin="hi").assert_refused(2, "instruction")
    cli("complete", "--input-first", "--batch", "-", stdin="hi").assert_refused(2, "instruction")
    cli("complete", "-f", "-", "--batch", "-", stdin="hi").assert_refused(2, "both")


def test_a_line_s_options_overrule_the_flags_for_that_line_alone(cli, engine):
    shared = {"max_tokens": 5, "seed": 1, "temperature": 1, "ignore_eos": True}
    own = [{"max_tokens": 2}, {}, {"seed": 2, "top_k": 3}, {"temperature": 0}, {"temperature": None, "stop": ["e"]}]
    rows = [{"prompt": "hi", "options": options} for options in own]
    flags = ["-n", 5, "--seed", 1, "--temperature", 1, "--ignore-eos", "--kv-dtype", "f32"]
    expected = [engine.complete("hi", kvchat.Options(**shared | options)).token_ids for options in own]
    assert [row["token_ids"] for row in cli("complete", "--batch", "-", *flags, stdin=lines(*rows)).objects] == expected
    assert [each.token_ids for each in engine.complete_many(rows, kvchat.Options(**shared))] == expected


def test_a_bad_option_fails_only_its_line(cli):
    bad = {
        "Did you mean max_tokens": {"max-tokens": 2},
        "temperature must be": {"temperature": "hot"},
        "true or false": {"seed": True},
        "max_tokens must be": {"max_tokens": 1.5},
        "stop string": {"stop": [[]]},
        "ignore_eos must be": {"ignore_eos": "yes"},
        "no option 'model'": {"model": "x"},
        "must be an object": [],
        "enforce the option regex": {"regex": "("},
        "the option top_logprobs exceeds": {"top_logprobs": 10**6},
    }
    rows = [{"prompt": "hi", "options": options} for options in (*bad.values(), None)]
    outcome = cli("complete", "--batch", "-", "-n", 1, stdin=lines(*rows))
    *failed, good = outcome.objects
    assert outcome.status == 2 and len(good["token_ids"]) == 1
    assert all(words in row["error"] and "--" not in row["error"] for words, row in zip(bad, failed, strict=True))
