"""Tokenizers and streaming, against transformers and the sentencepiece library."""

import functools
import importlib.resources
import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from kvchat.text.load_tokenizer import load_tokenizer
from kvchat.text.streaming import StopFilter, StreamDecoder
from kvchat.text.template import ChatTemplate
from tests.support import byte_level_tokenizer

SPM = importlib.resources.files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
WORDS = ["the", " the", "  ", " ", "\n", "12345", "é", "e\u0301", "🦙", "北", "'s", ".", "<", "s>", " user", "\t"]
TEXT = st.lists(st.sampled_from(WORDS) | st.characters(codec="utf-8"), max_size=12).map("".join)


def llama_2_style(normalized):
    """Byte fallback, and a normalizer that prepends a space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theusr<>", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    core = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    core.add_special_tokens([tokenizers.AddedToken(each, normalized=normalized, special=True) for each in pieces[:3]])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return core.to_str()


def with_digits_split():
    core = tokenizers.Tokenizer.from_str(byte_level_tokenizer())
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), core.pre_tokenizer])
    return core.to_str()


KINDS = {
    "plain": ("llama", byte_level_tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "smollm2": ("llama", with_digits_split, {"tokenizer_class": "GPT2Tokenizer"}),
    "qwen": ("qwen3", byte_level_tokenizer, {"tokenizer_class": "Qwen2Tokenizer"}),
    "r1 qwen": ("qwen2", byte_level_tokenizer, {"tokenizer_class": "LlamaTokenizerFast"}),
    "r1 llama": ("llama", byte_level_tokenizer, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    "llama 2": ("llama", lambda: llama_2_style(False), {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "legacy": ("llama", lambda: llama_2_style(True), {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    "no space": (
        "llama",
        lambda: llama_2_style(False),
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    ),
    "codellama": ("llama", lambda: llama_2_style(True), {"tokenizer_class": "CodeLlamaTokenizer"}),
    "mistral": ("mistral", lambda: llama_2_style(False), {"tokenizer_class": "LlamaTokenizer"}),
}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def tokenizer_and_folder(kind):
        folder = tmp_path_factory.mktemp("tokenizer")
        if kind == "sentencepiece":
            shutil.copy(SPM, folder / "tokenizer.model")
            family, settings = "mistral", {"added_tokens_decoder": {"32768": {"content": "<|end|>", "special": True}}}
        else:
            family, content, settings = KINDS[kind]
            (folder / "tokenizer.json").write_text(content())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "<s>"}))
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
        return load_tokenizer(folder, family), folder

    return tokenizer_and_folder


@functools.cache
def theirs(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
@given(before=TEXT, after=TEXT)
def test_ids_equal_transformers(make, kind, before, after):
    ours, folder = make(kind)
    text = f"{before}<s>{after}"
    assert ours.encode(text) == theirs(folder)(text, add_special_tokens=False).input_ids
    assert ours.encode_raw(f"a{before}") == theirs(folder)(f"a{before}").input_ids


@given(text=TEXT.filter(lambda text: "<s>" not in text))
def test_a_sentencepiece_model_encodes_as_its_library_does(make, text):
    ours, ids = make("sentencepiece")[0], library().encode(text)
    assert ours.encode_raw(text) == [1, *ids] and ours.decode(ids) == library().decode(ids)
    assert ours.encode_raw(f"<s>[INST]{text}<|end|>") == [1, library().piece_to_id("[INST]"), *ids, 32768]


@functools.cache
def library():
    return sentencepiece.SentencePieceProcessor(model_file=str(SPM))


def test_bos_can_be_configured_off(tmp_path):
    shutil.copy(SPM, tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    assert load_tokenizer(tmp_path, "llama").encode_raw("hello") == library().encode("hello")


@pytest.mark.parametrize("kind", ["plain", "llama 2", "sentencepiece"])
@given(data=st.data())
def test_streamed_text_equals_decoding_all_at_once(make, kind, data):
    ours = make(kind)[0]
    noise = st.lists(st.integers(0, 1100 if kind == "sentencepiece" else 319), max_size=4)
    ids = [token for run in data.draw(st.lists(TEXT.map(ours.encode) | noise, max_size=5)) for token in run]
    decoder = StreamDecoder(ours)
    assert "".join(map(decoder.push, ids)) + decoder.flush() == ours.decode(ids)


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
    ours, content = make(kind)[0], "the <s> </s><|im_end|>[INST]<|end|> \U0010fffd user"
    ids = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", ours).encode([{"role": role, "content": content}])
    assert [token for token in ids if token in ours.special] == [ours.added["<s>"]]
    assert ours.decode(ids).replace(" ", "") == content.replace(" ", "")
    assert ours.encode_raw("<s>the").count(ours.added["<s>"]) == 1


@given(st.lists(st.text("END x", max_size=3), max_size=8), st.lists(st.text("END", min_size=1, max_size=3), max_size=2))
def test_no_part_of_a_stop_string_is_shown(pieces, stops):
    stopper, text = StopFilter(stops), ""
    shown = "".join(map(stopper.push, pieces)) + stopper.flush()
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert stopper.stopped and shown == text[: min(found)]
            return
    assert not stopper.stopped and shown == text
