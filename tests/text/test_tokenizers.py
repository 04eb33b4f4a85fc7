"""Tokenizers and streaming, against the tokenizers and sentencepiece libraries."""

import functools
import importlib.resources
import json
import random
import re
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from kvchat.text.load_tokenizer import load_tokenizer
from kvchat.text.streaming import StopFilter, StreamDecoder, decode
from kvchat.text.template import ChatTemplate
from kvchat_weights import open_checkpoint
from tests.support import REAL_MODEL, byte_level_tokenizer

SPM = importlib.resources.files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
WORDS = ["the", " the", "  ", " ", "\n", "12345", "é", "e\u0301", "🦙", "北", "'s", ".", "<", "s>", " user", "\t"]
TEXT = st.lists(st.sampled_from(WORDS) | st.characters(codec="utf-8"), max_size=12).map("".join)


def llama_2_style(normalized, prepends=True):
    """Byte fallback, and a normalizer that prepends a space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theusr<>", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    core = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prepends + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prepends)
    core.add_special_tokens([tokenizers.AddedToken(each, normalized=normalized, special=True) for each in pieces[:3]])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return core.to_str()


def with_digits_split():
    core = tokenizers.Tokenizer.from_str(byte_level_tokenizer())
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), core.pre_tokenizer])
    return core.to_str()


# transformers rebuilds most of these by their class, and then gives other ids.
KINDS = {
    "plain": (byte_level_tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "smollm2": (with_digits_split, {"tokenizer_class": "GPT2Tokenizer"}),
    "qwen": (byte_level_tokenizer, {"tokenizer_class": "Qwen2Tokenizer"}),
    "llama 2": (lambda: llama_2_style(False), {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "legacy": (lambda: llama_2_style(True), {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    "yi": (lambda: llama_2_style(False, prepends=False), {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def tokenizer_and_folder(kind):
        folder = tmp_path_factory.mktemp("tokenizer")
        if kind == "sentencepiece":
            shutil.copy(SPM, folder / "tokenizer.model")
            settings = {"added_tokens_decoder": {"32768": {"content": "<|end|>", "special": True}}}
        else:
            content, settings = KINDS[kind]
            (folder / "tokenizer.json").write_text(content())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "<s>"}))
        return load_tokenizer(folder), folder

    return tokenizer_and_folder


@functools.cache
def generated_texts(*controls):
    """Each is a list of parts, of which some are control tokens."""
    draw = random.Random(0)
    words = [
        *WORDS,
        "\n\n",
        "\r\n",
        "\u00a0",
        "1",
        "2.",
        " 42",
        "٣",
        "привет",
        "नमस्ते",
        "שלום",
        "日本語",
        "**",
        *controls,
    ]
    return [draw.choices(words, k=draw.randint(1, 12)) for _ in range(10_000)]


def assert_equals_the_library(ours, folder, count):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in map("".join, generated_texts("<s>", "</s>", "<|im_start|>", "<|im_end|>")[:count]):
        ids = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text) == ids
        assert ours.encode_raw(f"a{text}") == theirs.encode(f"a{text}").ids
        assert decode(ours, ids) == theirs.decode([token for token in ids if token not in ours.special])


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_equal_those_of_the_published_file(make, kind):
    assert_equals_the_library(*make(kind), count=1000)


@pytest.mark.slow
def test_smollm2_on_ten_thousand_texts():
    folder = open_checkpoint(REAL_MODEL).folder
    ours = load_tokenizer(folder)
    assert ours.encode_raw("\n\n1") == [1116, 33]
    assert_equals_the_library(ours, folder, count=10_000)


def test_sentencepiece_on_ten_thousand_texts(make):
    ours, controls = make("sentencepiece")[0], ("<s>", "</s>", "[INST]")
    for text in map("".join, generated_texts(*controls)):
        expected = []
        for part in re.split(r"(</?s>|\[INST\])", text):
            expected += [library().piece_to_id(part)] if part in controls else library().encode(part)
        assert ours.encode(text) == expected


def test_a_file_that_adds_no_leading_space_gets_none(make):
    ours = make("yi")[0]
    assert ours.encode("the") == [ours.pieces()["t"], ours.pieces()["he"]]


@pytest.mark.parametrize(
    ("settings", "text", "ids"),
    [
        ({"legacy": False}, "Hi</s>there", [1, 15359, 2, 15325]),
        ({"legacy": True}, "Hi</s>there", [1, 15359, 2, 736]),
        ({"add_prefix_space": False}, "there", [1, 15325]),
        ({"add_bos_token": False, "add_eos_token": True}, "Hi", [15359, 2]),
        (
            {"added_tokens_decoder": {"2": {"content": "</s>", "lstrip": True, "rstrip": True}}},
            "Hi \n</s>\n there",
            [1, 15359, 2, 736],
        ),
    ],
)
def test_the_settings_of_mistrals_first_sentencepiece_model(tmp_path, settings, text, ids):
    shutil.copy(SPM.with_name("tokenizer.model.v1"), tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).encode_raw(text) == ids


@given(text=TEXT.filter(lambda text: "<s>" not in text))
def test_a_sentencepiece_model_encodes_as_its_library_does(make, text):
    ours, ids = make("sentencepiece")[0], library().encode(text)
    assert ours.encode_raw(text) == [1, *ids] and decode(ours, ids) == library().decode(ids)
    assert ours.encode_raw(f"<s>[INST]{text}<|end|>") == [1, library().piece_to_id("[INST]"), *ids, 32768]


@functools.cache
def library():
    return sentencepiece.SentencePieceProcessor(model_file=str(SPM))


@given(st.lists(st.integers(0, 319), max_size=30))
def test_broken_characters_decode_as_the_library_does(make, ids):
    ours, folder = make("plain")
    assert decode(ours, ids) == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(ids)


@pytest.mark.parametrize("kind", ["plain", "llama 2", "sentencepiece"])
def test_each_character_of_a_run_of_bytes_shows_once_it_is_whole(make, kind):
    ours = make(kind)[0]
    decoder = StreamDecoder(ours)
    assert [text for text in map(decoder.push, ours.encode("🦙🦙🦙")) if text] == ["🦙"] * 3


@pytest.mark.parametrize("kind", ["plain", "llama 2", "sentencepiece"])
@pytest.mark.parametrize("prompt", ["the", "🦙🦙🦙", "the\n"])
def test_a_continuation_keeps_its_leading_space(make, kind, prompt):
    ours = make(kind)[0]
    before = ours.encode_raw(prompt)
    decoder, ids = StreamDecoder(ours, before), ours.encode_raw(f"{prompt} the 🦙")[len(before) :]
    assert "".join(map(decoder.push, ids)) + decoder.flush() == " the 🦙"


@pytest.mark.parametrize("kind", [*KINDS, "sentencepiece"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_control_tokens_in_a_message_stay_text_and_bos_comes_once(make, kind, role):
    ours, content = make(kind)[0], "the <s> </s><|im_end|>[INST]<|end|> \U000e01ef user"
    ids = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", ours).encode([{"role": role, "content": content}])
    assert [token for token in ids if token in ours.special] == [ours.added["<s>"]]
    assert decode(ours, ids).replace(" ", "") == content.replace(" ", "")
    assert ours.encode_raw("<s>the").count(ours.added["<s>"]) == 1


@given(st.lists(st.text("END x", max_size=3), max_size=8), st.lists(st.text("END", min_size=1, max_size=3), max_size=2))
def test_no_part_of_a_stop_string_is_shown(pieces, stops):
    stopper, text = StopFilter(stops), ""
    shown = "".join(map(stopper.push, pieces)) + stopper.flush()
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert stopper.found and shown == text[: min(found)]
            return
    assert not stopper.found and shown == text


def test_a_stop_string_is_compared_about_once_for_each_character():
    comparisons = []

    class Counted(str):
        def startswith(self, text):
            comparisons.append(len(text))
            return super().startswith(text)

    stopper = StopFilter([Counted("ab" * 50_000)])
    assert "".join(stopper.push(piece) for piece in ["ab", "ab", "x"] * 100) == "ababx" * 100
    assert len(comparisons) <= 2 * 500 and max(comparisons) <= 5
