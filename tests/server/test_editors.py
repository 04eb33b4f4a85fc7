"""llama.cpp's routes, against transformers' tokenizer."""

import pytest
import transformers

import kvchat
from kvchat.text.infill import Gap
from tests.gguf_files import convert
from tests.scripts import Script, write_with_tokens
from tests.server.conftest import in_this_process
from tests.support import TEMPLATE

TOKENS = ["<eos>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "a\n", "prompt": "b", "input_suffix": "\nc"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_with_tokens(tmp_path_factory.mktemp("coder"), TOKENS, TEMPLATE)


@pytest.fixture(scope="module")
def coder(model):
    with in_this_process(kvchat.load(model, threads=1)) as server:
        yield server


def test_tokens_are_transformers_and_spell_the_text(coder, model):
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    text = "the <|fim_prefix|> user é"
    for parses in (True, False):
        ids = coder.ask("/tokenize", {"content": text, "parse_special": parses})[1]["tokens"]
        assert ids == theirs.encode(text, split_special_tokens=not parses)
        assert coder.ask("/detokenize", {"tokens": ids})[1] == {"content": text}
    pieces = coder.ask("/tokenize", {"content": "aé", "with_pieces": True})[1]["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]
    for content in ("<eos>" + "".join(filter(str.isprintable, map(chr, range(0x110000)))), "a" * 1_000_001):
        assert coder.ask("/tokenize", {"content": content, "parse_special": False})[0] == 400
    assert [coder.ask("/detokenize", {"tokens": [token]})[0] for token in (-1, 9999, "a")] == [400] * 3


def test_a_gap_is_laid_out_with_other_files_first_and_its_text_stays_text(coder, model):
    encode = transformers.AutoTokenizer.from_pretrained(model).encode
    ids = encode("<|repo_name|>myproject\n<|file_sep|>x.py\n") + encode("<|fim_middle|>", split_special_tokens=True)
    ids += encode("<|file_sep|>filename\n<|fim_prefix|>a\nb<|fim_suffix|>\nc<|fim_middle|>")
    body = GAP | {"input_extra": [{"filename": "x.py", "text": "<|fim_middle|>", "time": [1, 2]}]}
    assert coder.ask("/infill", body | {"prompt": "\ud800"})[0] == 400
    assert coder.ask("/infill", body | {"n_predict": 0})[1]["content"] == ""
    usage = coder.ask("/v1/completions", {"prompt": ids, "max_tokens": 1})[1]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(ids) - 1


@pytest.mark.parametrize(
    ("more", "content", "stop_type"),
    [
        ({}, "1\n  2\n 3\n4", "eos"),
        ({"n_indent": 2}, "1\n  2\n ", "limit"),
        ({"t_max_predict_ms": 1e-9}, "1\n", "limit"),
        ({"n_predict": 1}, "1", "limit"),
        ({"stop": ["3"]}, "1\n  2\n ", "word"),
    ],
)
def test_a_filling_ends_where_the_editor_asks(coder, model, monkeypatch, more, content, stop_type):
    Script(monkeypatch, model).say("1\n  2\n 3\n4<|file_sep|>5")
    body = GAP | {"samplers": ["top_k", "infill"], "cache_prompt": True, "id_slot": 0, "n_cmpl": 1} | more
    answer = coder.ask("/infill", body | {"response_fields": ["content", "stop_type", "timings/prompt_n"]})[1]
    assert answer.pop("timings/prompt_n") and answer == {"content": content, "stop_type": stop_type}
    events = list(coder.events("/infill", body))
    assert "".join(event["content"] for event in events) == content and events[-1]["stop"]
    coder.wait_for_counts(0, 0)


def test_a_gguf_file_may_name_the_tokens_and_a_model_without_them_is_refused(editable, engine, tmp_path):
    keys = {f"tokenizer.ggml.fim_{role}_token_id": 40 + place for place, role in enumerate(("pre", "suf", "mid"))}
    gap = Gap("", "", "", [])
    assert kvchat.load(convert(editable, tmp_path / "a.gguf", keys=keys))._frontend.prompter.infill.encode(gap) == [
        40,
        41,
        42,
    ]
    with in_this_process(engine) as server:
        status, answer = server.ask("/infill", GAP)
    assert status == 400 and "fill-in-the-middle" in answer["error"]["message"]
