"""Each form of tool call is shown, read, constrained and written back, whichever way the messages come in."""

import json
from dataclasses import replace

import jsonschema
import pytest
import transformers

import kvchat
from kvchat import Options, ToolCall, UsageError
from kvchat.text.call_reader import CallReader
from kvchat.text.calls import FORMS, UNKNOWN
from tests.gguf_files import convert
from tests.support import TEMPLATE, edit_json, make_special
from tests.tool_use import CLOCK, LIKE_GRANITE_3, LIKE_LLAMA, LIKE_PHI, TOOLS, picky, template_for

HI = {"role": "user", "content": "hi"}
GREEDY = Options(tools=TOOLS, temperature=0)
CALLS = [ToolCall("clock", {"hour": 3}), ToolCall("weather", {"city": "Oslo"})]
LISTED = '[{"name": "clock", "arguments": {"hour": 3}}, {"name": "weather", "arguments": {"city": "Oslo"}}]'
RESULTS = [{"role": "tool", "content": "three"}, {"role": "tool", "content": "snow"}]


def prompt_of(engine, messages, tools=TOOLS):
    ids = engine.encode({"messages": messages, "options": {"tools": tools}})
    return b"".join(engine.spell(token)[0] for token in ids).decode()


@pytest.mark.parametrize("form", [*FORMS, UNKNOWN], ids=lambda form: form.sign)
def test_every_form_reads_what_it_writes(form):
    tags = [tag for tag in form.tags if tag != form.notation.strings[0].closing]  # no string can hold that
    calls = [*CALLS, ToolCall("clock", {"awkward": "".join(tags) + '"; \t'})]
    written = form.write([{"name": call.name, "arguments": call.arguments} for call in calls])
    assert CallReader(form, {"clock", "weather"}).read(written) == ("", calls)


@pytest.mark.parametrize(
    ("template", "closer"), [(LIKE_GRANITE_3, ""), (LIKE_PHI, "<|/tool_call|>")], ids=["granite", "phi"]
)
def test_a_list_of_calls_is_read_constrained_and_written_back(parrot, template, closer):
    pieces = list(filter(None, ["<|tool_call|>", LISTED, closer]))
    engine = kvchat.load(make_special(parrot(*pieces), "<|tool_call|>", closer), chat_template=template)
    reply = engine.complete([{"role": "system", "content": "Help."}, HI], GREEDY)
    assert (reply.answer, reply.tool_calls) == ("", CALLS)
    assert engine.complete("hi", replace(GREEDY, tool_choice="required")).text == reply.text
    forced = engine.complete("hi", replace(GREEDY, tool_choice="clock"))
    assert forced.text.startswith("<|tool_call|>") and forced.text.endswith("]" + closer) and not forced.answer
    (call,) = forced.tool_calls
    jsonschema.validate(call.arguments, CLOCK["function"]["parameters"])

    messages = [HI, {"role": "assistant", "tool_calls": CALLS}, *RESULTS]
    written = "<|tool_call|>" + LISTED + closer
    assert f"assistant\n{written}<|im_end|>\n<|im_start|>tool\nthree" in prompt_of(engine, messages)
    marker = reply.token_ids[0]
    assert marker in engine.encode(messages) and marker not in engine.encode("<|tool_call|>")


def test_a_real_tab_in_an_argument_is_kept(parrot):
    model = parrot("<tool_call>", '\n{"name": "weather", "arguments": {"city": "Os', "\t\t", 'lo"}}\n</tool_call>')
    reply = kvchat.load(model, chat_template=template_for("hermes")).complete("hi", GREEDY)
    assert (reply.answer, reply.tool_calls) == ("", [ToolCall("weather", {"city": "Os\t\tlo"})])


def test_phi_s_tools_go_into_the_system_message_as_text(parrot):
    model = parrot("<|tool_call|>", LISTED, "<|/tool_call|>")  # as in Phi's tokenizer, these are not special
    engine = kvchat.load(model, chat_template=LIKE_PHI)
    system = {"role": "system", "content": "Help."}
    listed = json.dumps([{k: v for k, v in tool["function"].items() if v} for tool in TOOLS])
    theirs = transformers.AutoTokenizer.from_pretrained(model, chat_template=LIKE_PHI).apply_chat_template
    expected = theirs([system | {"tools": listed}, HI], add_generation_prompt=True, tokenize=False)
    assert prompt_of(engine, [system, HI]) == expected
    assert prompt_of(engine, [HI]) == expected.replace("Help.", "")
    for field in (listed, json.loads(listed)):
        assert prompt_of(engine, [system | {"tools": field}, HI], None) == expected
    assert "<|tool|>any text<|/tool|>" in prompt_of(engine, [system | {"tools": "any text"}, HI], None)
    with pytest.raises(UsageError, match="Drop the field"):
        prompt_of(engine, [system | {"tools": listed}, HI], [CLOCK])
    assert engine.complete("hi", GREEDY).token_ids[0] not in engine.encode("<|tool_call|>")


def test_llama_s_two_calls_can_be_handed_back_as_a_batch_reports_them(parrot, cli, tmp_path):
    bare = [json.dumps({"name": call.name, "parameters": call.arguments}) for call in CALLS]
    model = parrot(bare[0], "; ", bare[1])
    edit_json(model / "tokenizer_config.json", chat_template=LIKE_LLAMA)

    def answer(messages):
        line = json.dumps({"messages": messages, "options": {"tools": TOOLS}})
        (row,) = cli("complete", "-m", model, "--temp", 0, "--batch", "-", stdin=line).objects
        return row

    calls = answer([HI])["tool_calls"]
    assert [call["name"] for call in calls] == ["clock", "weather"]
    turns = [HI]
    for call, result in zip(calls, RESULTS):
        function = {"name": call["name"], "arguments": call["arguments"]}
        turns += [{"role": "assistant", "tool_calls": [{"function": function}]}, result]
    together = [HI, {"role": "assistant", "tool_calls": calls}, *RESULTS]
    assert answer(together)["prompt_ids"] == answer(turns)["prompt_ids"]


FOR_TOOLS = picky("{% for tool in tools %}{{ tool.function.name }}{{ note }}{% endfor %}<tool_call>")
NAMED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": FOR_TOOLS}]


@pytest.mark.parametrize("place", ["settings", "files", "gguf"])
def test_with_tools_the_template_named_tool_use_is_taken(editable, tmp_path, place):
    edit_json(editable / "tokenizer_config.json", chat_template=NAMED)
    theirs = transformers.AutoTokenizer.from_pretrained(editable)
    model = editable
    if place == "files":
        theirs.save_pretrained(editable)
        assert "chat_template" not in json.loads((editable / "tokenizer_config.json").read_text())
    if place == "gguf":
        model = convert(editable, tmp_path / "a.gguf", keys={"tokenizer.chat_template.tool_use": FOR_TOOLS})
    engine = kvchat.load(model, template_variables={"note": "!"})
    for tools in (TOOLS, None):
        expected = theirs.apply_chat_template([HI], tools, add_generation_prompt=True, tokenize=False, note="!")
        assert prompt_of(engine, [HI], tools) == expected
    assert engine.complete("hi", replace(GREEDY, tool_choice="clock")).text.startswith("<tool_call>\n")


def test_tool_use_alone_serves_as_the_default_and_a_given_template_overrules_it(editable):
    edit_json(editable / "tokenizer_config.json", chat_template=NAMED[1:])
    assert prompt_of(kvchat.load(editable), [HI], None).startswith("<tool_call><|im_start|>user\nhi")
    assert prompt_of(kvchat.load(editable, chat_template=template_for("llama")), [HI]).startswith("[{")


def test_a_tool_needs_no_description_even_if_the_template_does(tiny):
    head = "{% for tool in tools %}{{ tool.function.name + ':' + tool.function.description }}{% endfor %}<tool_call>"
    assert prompt_of(kvchat.load(tiny, chat_template=picky(head)), [HI]).startswith("weather:clock:<tool_call>")
