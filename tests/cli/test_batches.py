import itertools
import json
import tracemalloc

import pytest
import transformers

import kvchat

RUN = ["complete", "-n", 2, "--batch", "-"]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"where": "north"}}}
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | FILTER }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("filter", ["string", "trim"])
def test_parts_tool_calls_and_a_continued_message_render_as_in_transformers(cli, tiny, tmp_path, filter):
    (tmp_path / "template").write_text(template := TOOL_TEMPLATE.replace("FILTER", filter))
    parts = [{"type": "text", "text": "the wea"}, {"type": "text", "text": "ther?"}]
    calling, result = {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "fine"}
    begun = [user("hi"), {"role": "assistant", "content": "the weather is "}]
    rows = lines(
        {"messages": [user(parts), calling | {"content": None}, result]},
        {"messages": begun, "continue_final_message": True},
    )
    outcome = cli(*RUN, "--chat-template", tmp_path / "template", stdin=rows)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny, chat_template=template).apply_chat_template
    assert [row["prompt_ids"] for row in outcome.objects] == [
        theirs([user("the weather?"), calling | {"content": ""}, result], add_generation_prompt=True).input_ids,
        theirs(begun, continue_final_message=True).input_ids,
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a", "id": 1e999}', "not a finite number"),
        ('{"prompt": "a", "id": NaN}', "not a finite number"),
        ('{"prompt": "a", "id": ' + "9" * 5000 + "}", "too many digits"),
        ('{"prompt": "a", "id": ' + "[" * 70 + "]" * 70 + "}", "limit of 64"),
        ('{"prompt": "a", "id": ' + "[" * 100_000, "limit of 64"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"prompt": "a", "continue_final_message": true}', "messages"),
        (lines({"messages": [user("a")], "continue_final_message": True}), "assistant's"),
        (lines({"messages": [user("a")], "continue_final_message": "no"}), "true or false"),
        (lines({"messages": [user([{"type": "image_url", "image_url": "a"}])]}), "only text"),
        (lines({"messages": [user(None)]}), "content"),
        (lines({"messages": [user("a") | {"images": ["a"]}]}), "images"),
        ('{"prompt": "break"}', "template failed"),
        ('{"prompt": "silence"}', "does not write"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_fails_alone_and_the_output_is_json(cli, tmp_path, line, words):
    template = "{% set text = messages[-1].content %}{{ 1 / 0 if text == 'break' }}{{ text if text != 'silence' }}"
    (tmp_path / "template").write_text(template)
    outcome = cli(*RUN, "--chat-template", tmp_path / "template", stdin=f'{line}\n{{"prompt": "fine"}}')
    bad, good = (json.loads(each, parse_constant=pytest.fail) for each in outcome.out.splitlines())
    assert outcome.status == 2 and words in bad["error"] and "text" in good


@pytest.mark.parametrize("heading", ["# my prompts", "// one\n// two", "Prompts for Tuesday"])
def test_json_lines_after_a_heading_are_read_as_json(cli, engine, tmp_path, heading):
    (tmp_path / "batch.txt").write_text(text := f"{heading}\n" + lines({"id": 7, "prompt": "hi"}))
    expected = engine.encode("hi")
    for outcome in (cli(*RUN, stdin=text), cli(*RUN[:-1], tmp_path / "batch.txt")):
        *comments, row = outcome.objects
        assert (row["id"], row["prompt_ids"]) == (7, expected)
        assert ["not JSON" in each["error"] for each in comments] == [True] * len(heading.splitlines())


def test_objects_with_other_fields_after_a_comment_are_not_sent_as_prompts(cli):
    rows = cli(*RUN, stdin="# mine\n" + lines({"question": "hi"})).objects
    assert ["error" in row for row in rows] == [True, True]


def test_an_object_far_down_among_plain_prompts_is_an_error(cli):
    assert "is JSON, but" in cli(*RUN, stdin="plain\n" * 20 + lines({"prompt": "hi"})).objects[-1]["error"]


def test_utf_16_that_is_cut_has_its_whole_lines_answered_and_a_broken_pair_is_refused(cli):
    whole = "one\ntwo\nthr".encode("utf-16")
    outcome = cli(*RUN, stdin=whole + b"x")
    assert outcome.status == 2 and ["error" in row for row in outcome.objects] == [False, False, True]
    outcome = cli(*RUN, stdin=whole + b"\x00\xd8x\x00")
    assert outcome.status == 2 and "Save it as UTF-8" in outcome.objects[-1]["error"]


def test_a_line_past_the_limit_ends_the_batch_after_what_came_before(cli, monkeypatch):
    monkeypatch.setattr("kvchat.cli.inputs.MAX_CHARACTERS", 50)
    answer, error = cli(*RUN, stdin="one\n" + "x" * 200 + "\nnever read").objects
    assert answer["line"] == 1 and "limit of 50" in error["error"]


def test_an_unforeseen_error_in_reading_a_pipe_ends_the_batch(cli, monkeypatch):
    def failing(path):
        yield 1, "one"
        raise MemoryError("no room")

    monkeypatch.setattr("kvchat.cli.batch.read_lines", failing)
    answer, error = cli(*RUN).objects
    assert answer["line"] == 1 and error == {"error": "no room"}


def test_a_second_batch_is_refused_and_a_second_system_prompt_is_reported(cli):
    cli(*RUN, "--batch", "other").assert_refused(2, "one file")
    assert "--system is given more than once" in cli(*RUN, "--system", "a", "--system", "b", stdin="hi").err


@pytest.mark.slow
def test_a_hundred_million_samples_need_no_more_memory_than_a_few(engine):
    samples = engine.complete_many(["hi"], kvchat.Options(max_tokens=1), samples=100_000_000)
    tracemalloc.start()
    try:
        assert sum(len(reply.token_ids) for reply in itertools.islice(samples, 500)) == 500
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
