"""Where a reply ends, what its text is, and what the checkpoint has to say about both."""

import pytest
import tokenizers
import torch
import transformers

import kvchat
from kvchat import Options
from kvchat.generation.generation_config import NOT_APPLIED
from kvchat.generation.options import SAMPLING_DEFAULTS
from tests.support import TEMPLATE, edit_json, make_special, oracle
from tests.text.test_tokenizers import llama_2_style

GREEDY = Options(temperature=0, max_tokens=12)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|turn|>", "Yes\n", 3),
        ("\n<|turn|>user", "Yes", 4),
        ("<|turn|>system", "Yes\nuser!", 6),
        ("turn", "Yes\nuser!", 6),
    ],
)
def test_a_stop_string_may_name_a_control_token(parrot, stop, text, tokens):
    model = make_special(parrot("Yes", "\n", "<|turn|>", "user", "!"), "<|turn|>")
    engine = kvchat.load(model, chat_template="{{ messages[0].content }}")
    reply = engine.complete("hi", Options(stop=stop))
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == (text, tokens, "stop")


def test_a_reply_ends_with_the_token_that_ends_the_templates_turns(parrot):
    model = parrot("Yes", "<|end|>", " and on")
    engine = kvchat.load(model, chat_template=TEMPLATE.replace("<|im_end|>", " <|end|>"))
    assert engine.complete("hi").text == "Yes"
    assert engine.complete("hi", raw=True).text == "Yes<|end|> and on"
    assert engine.complete("hi", Options(ignore_eos=True, max_tokens=3)).text == "Yes<|end|> and on"


def test_reasoning_tags_that_are_special_stay_in_the_text_and_go_back_as_tokens(parrot):
    engine = kvchat.load(make_special(parrot("[THINK]", "hmm", "[/THINK]", "Yes"), "[THINK]", "[/THINK]"))
    chat = engine.converse()
    first = chat.send("Is [THINK] a tag?")
    assert first.text == "[THINK]hmm[/THINK]Yes" and first.token_ids[0] not in first.prompt_ids
    held = first.prompt_ids + first.token_ids
    assert chat.send("Sure?").prompt_ids[: len(held)] == held


@pytest.mark.parametrize("setting", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
@pytest.mark.parametrize(("backend", "draft"), [("native", "itself"), ("torch", "none")])
@pytest.mark.usefixtures("eager_drafts")
def test_forbidden_tokens_are_those_of_transformers(editable, engine, setting, backend, draft):
    free = engine.complete("hello", GREEDY)
    prompt, usual = free.prompt_ids, free.token_ids
    value = {"bad_words_ids": [[prompt[-1], usual[0]], usual[3:5], [usual[2]]]}.get(setting, usual[:3])
    edit_json(editable / "generation_config.json", **{setting: value})
    expected = oracle(str(editable)).generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    draft = draft.replace("itself", str(editable))
    reply = kvchat.load(editable, kv_dtype="f32", backend=backend, draft=draft).complete("hello", GREEDY)
    assert prompt + reply.token_ids == expected[0].tolist() and reply.token_ids != usual


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_checkpoints_stop_strings_count_beside_the_users(parrot, file):
    model = parrot("one ", "two ", "three")
    (model / "generation_config.json").unlink()
    edit_json(model / file, stop_strings="two")
    engine = kvchat.load(model)
    assert engine.complete("hi", Options(stop="never")).text == "one "
    assert engine.complete("hi", Options(ignore_eos=True, max_tokens=3)).text == "one two three"


def test_other_settings_that_would_change_the_reply_get_a_notice(cli, editable):
    edit_json(editable / "generation_config.json", num_beams=1, max_length=4096, use_cache=False)
    assert "does not apply" not in cli("complete", "hi", "-n", 1, "-m", editable).err
    edit_json(editable / "generation_config.json", no_repeat_ngram_size=3, max_new_tokens=9)
    assert "no_repeat_ngram_size=3, max_new_tokens=9" in cli("complete", "hi", "-n", 1, "-m", editable).err


@pytest.mark.parametrize(
    "setting", [{"suppress_tokens": "a"}, {"bad_words_ids": [1]}, {"stop_strings": [4]}, {"eos_token_id": "2"}]
)
def test_a_malformed_setting_is_refused(cli, editable, setting):
    edit_json(editable / "generation_config.json", **setting)
    cli("complete", "hi", "-m", editable).assert_refused(1, *setting)


def test_every_generation_setting_of_transformers_is_accounted_for():
    honoured = {*SAMPLING_DEFAULTS, "do_sample", "eos_token_id", "stop_strings", "bad_words_ids"}
    honoured |= {"suppress_tokens", "begin_suppress_tokens"}
    only_with_beams = {"length_penalty", "diversity_penalty", "early_stopping"}
    harmless = ("_", "assistant", "cache", "compile", "output", "bos", "pad", "decoder", "return", "transformers")
    harmless += ("continuous", "disable", "is_assistant", "low_memory", "max_cache", "max_matching", "num_assistant")
    harmless += ("prefill", "prompt_lookup", "remove_invalid", "renormalize", "speculation", "target", "use_")
    others = vars(transformers.GenerationConfig()).keys() - honoured - only_with_beams - NOT_APPLIED.keys()
    assert [name for name in others if not name.startswith(harmless)] == []


def test_a_reply_goes_on_from_the_very_tokens_that_it_wrote(editable, tmp_path):
    """Its tokenizer drops a first space and spells by bytes, and the model seldom picks the usual tokens."""
    core = tokenizers.Tokenizer.from_str(llama_2_style(normalized=False))
    core.save(str(editable / "tokenizer.json"))
    engine = kvchat.load(editable, kv_dtype="f32")
    whole = engine.converse().send("the", Options(temperature=0, max_tokens=24, ignore_eos=True))
    chat, one = engine.converse(), Options(temperature=0, max_tokens=1, ignore_eos=True)
    replies = [chat.send("the", one)]
    for _ in range(23):
        chat.transcript.save(tmp_path / "chat.json")
        chat = engine.converse(transcript=kvchat.Transcript.load(tmp_path / "chat.json"))
        replies.append(chat.continue_reply(one))
    assert replies[-1].prompt_ids + replies[-1].token_ids == whole.prompt_ids + whole.token_ids
    assert chat.messages[-1]["content"] == whole.text


def test_a_reply_without_its_tokens_gets_the_space_that_the_template_puts_before_one(tiny):
    template = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    engine = kvchat.load(tiny, chat_template=template)
    chat = engine.converse()
    chat.messages += [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the north"}]
    assert engine.decode(chat.continue_reply(GREEDY).prompt_ids) == "[hi] the north"


@pytest.mark.parametrize(
    "demand", ["{{ raise_exception('') if messages[0].role != 'system' }}", "{{ raise_exception('') if messages[3] }}"]
)
def test_the_end_of_a_turn_is_found_in_a_template_that_is_picky(parrot, demand):
    template = demand + TEMPLATE.replace("<|im_end|>", "<|end|>").replace("in messages", "in messages[-1:]")
    engine = kvchat.load(parrot("Yes", "<|end|>", " and on"), chat_template=template)
    assert engine.complete("hi", system="hush").text == "Yes"
