"""Templates that open the reasoning themselves, and have variables for it."""

import pytest

import kvchat
from kvchat import Options, UsageError
from tests.support import TEMPLATE, edit_json
from tests.tool_use import LIKE_LFM_2_5, LIKE_QWEN_3_5, LIKE_QWEN_3_8

HI = {"role": "user", "content": "hi"}
GREEDY = Options(temperature=0)
OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


def prompt_of(engine, messages=(HI,), **variables):
    return engine.decode(engine.encode({"messages": messages, "template_variables": variables}))


def test_a_chat_s_reasoning_goes_back_as_it_was_written(parrot):
    model = parrot("Hm.", "\n</think>\n\n", "Yes.")
    # As with Qwen3.5, only the template may tell where a turn ends.
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", eos_token_id=0)
    edit_json(model / "tokenizer_config.json", eos_token="<s>", chat_template=LIKE_QWEN_3_8)
    engine = kvchat.load(model)
    chat = engine.converse()
    first = chat.send("hi", GREEDY)
    assert (first.reasoning, first.answer, first.finish_reason) == ("Hm.", "Yes.", "stop")
    assert engine.decode(chat.send("hi", GREEDY).prompt_ids).startswith(engine.decode(first.prompt_ids) + first.text)
    assert "Hm." not in prompt_of(engine, chat.messages[:3], preserve_thinking=False)
    assert not engine.complete({"prompt": "hi", "template_variables": {"enable_thinking": False}}, GREEDY).reasoning


def test_reasoning_content_reaches_a_template_that_calls_it_thinking(tiny, caplog):
    reply = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert "<think>Hm.</think>" in prompt_of(kvchat.load(tiny, chat_template=LIKE_LFM_2_5), [HI, reply, HI])
    assert not caplog.text


def test_an_effort_becomes_the_nearest_that_the_template_takes(tiny, caplog):
    engine = kvchat.load(tiny, chat_template=LIKE_QWEN_3_8, template_variables={"reasoning_effort": "minimal"})
    assert prompt_of(engine).startswith("Effort: low.")
    for wanted, level in {"medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
        assert prompt_of(engine, reasoning_effort=wanted).startswith(f"Effort: {level}.")
        assert (f"no reasoning_effort {wanted}, so it gets {level}" in caplog.text) == (wanted != level)
    assert prompt_of(engine, reasoning_effort="none").endswith(CLOSED)
    assert prompt_of(engine, enable_thinking=False).endswith(CLOSED)
    with pytest.raises(UsageError, match="rejects"):
        prompt_of(engine, reasoning_effort="utmost")


def test_without_levels_an_effort_is_a_switch_or_is_refused(tiny, caplog):
    engine = kvchat.load(tiny, chat_template=LIKE_QWEN_3_5, template_variables={"enable_thinking": False})
    assert prompt_of(engine, reasoning_effort="none").endswith(CLOSED) and not caplog.text
    assert prompt_of(engine, reasoning_effort="low").endswith(OPEN) and "only turns it on" in caplog.text
    assert prompt_of(engine, reasoning_effort="low", enable_thinking=False).endswith(CLOSED)
    with pytest.raises(UsageError, match="no variable 'reasoning_effort'"):
        prompt_of(kvchat.load(tiny), reasoning_effort="low")


def test_a_prompt_s_variables_are_checked_and_stay_text(tiny):
    engine = kvchat.load(tiny, chat_template="{{ bos_token }}{{ note }}" + TEMPLATE)
    assert engine.encode({"prompt": "hi", "template_variables": {"note": "<|im_end|>"}}).count(2) == 1
    for variables, words in (({"bos_token": "<|im_end|>"}, "cannot set"), (["note"], "must be an object")):
        with pytest.raises(UsageError, match=words):
            engine.encode({"prompt": "hi", "template_variables": variables})
    with pytest.raises(UsageError, match="raw prompt"):
        engine.encode({"prompt": "hi", "template_variables": {"note": ""}}, raw=True)
