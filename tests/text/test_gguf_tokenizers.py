"""Tokenizers rebuilt from GGUF, against the originals."""

import importlib.resources
import json

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from kvchat.text.gguf_tokenizer import build_tokenizer
from kvchat.text.streaming import decode
from kvchat.text.template import ChatTemplate
from kvchat_weights import open_checkpoint
from kvchat_weights.gguf.header import Header
from kvchat_weights.gguf.vocabulary import SPLITTINGS, vocabulary_of
from tests.gguf_files import byte_level_keys, sentencepiece_keys
from tests.support import REAL_MODEL, TEMPLATE
from tests.text.test_tokenizers import SPM, TEXT


def vocabulary(keys, architecture="llama"):
    return vocabulary_of(Header(keys | {"general.architecture": architecture}, {}), "a file")


@pytest.fixture(scope="module")
def mistral():
    return build_tokenizer(vocabulary(sentencepiece_keys(SPM))), sentencepiece.SentencePieceProcessor(str(SPM))


@pytest.fixture(scope="module")
def smollm():
    content = (open_checkpoint(REAL_MODEL).folder / "tokenizer.json").read_text()
    return build_tokenizer(vocabulary(byte_level_keys(content, "smollm"))), tokenizers.Tokenizer.from_str(content)


@given(text=TEXT.filter(lambda text: "<s>" not in text))
def test_sentencepiece(mistral, text):
    ours, theirs = mistral
    ids = theirs.encode(text, add_bos=True)
    assert ours.encode_raw(text) == ids and decode(ours, ids[1:]) == theirs.decode(ids)


@pytest.mark.slow
@given(text=TEXT)
def test_byte_level_bpe(smollm, text):
    ours, theirs = smollm
    text += "<|im_start|>\n\n12 " + text
    assert ours.encode_raw(text) == theirs.encode(text).ids


def published_pattern(name):
    if name == "tekken":
        tekken = importlib.resources.files("mistral_common") / "data/tekken_240911.json"
        return json.loads(tekken.read_text())["config"]["pattern"]
    return PRETOKENIZE_REGEX if name == "qwen2" else TikTokenConverter().pattern


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "tekken"])
def test_words_are_cut_as_published(name):
    patterns = *SPLITTINGS[name].patterns, published_pattern(name)
    ours, theirs = (tokenizers.pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns)

    @given(text=TEXT)
    def check(text):
        text += "HTTPServer'LL camelCase ./\n/\r\n  " + text
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)

    check()


@pytest.mark.parametrize(
    ("pre", "given", "adds"), [("llama-bpe", None, 1), ("llama-bpe", False, 0), ("qwen2", None, 0)]
)
def test_bos_is_added_as_the_file_says_and_only_once(pre, given, adds):
    ours = build_tokenizer(vocabulary(byte_level_keys(pre=pre) | {"tokenizer.ggml.add_bos_token": given}))
    assert ours.encode_raw("the").count(0) == adds and ours.encode_raw("<s>the").count(0) == 1


def test_end_tokens_are_known_by_their_spelling_and_stay_text_in_a_message():
    keys = byte_level_keys()
    first = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += ["<|eot_id|>", "</s>", "<think>", "[PAD]"]
    keys["tokenizer.ggml.token_type"] += [1, 1, 4, 5]
    read = vocabulary(keys)
    ours = build_tokenizer(read)
    assert read.end_ids == {2, first} and ours.encode("<|eot_id|><think>") == [first, first + 2]
    assert decode(ours, range(first, first + 4)) == "</s><think>"
    ids = ChatTemplate(TEMPLATE, ours).encode([{"role": "user", "content": "<|eot_id|><|im_end|>"}])
    assert first not in ids and ids.count(2) == 1


def test_sentencepiece_with_added_tokens_as_gemma_and_phi_have_them():
    keys = sentencepiece_keys(SPM)
    first = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += ["<|user|>", "   "]
    keys["tokenizer.ggml.token_type"] += [3, 4]
    keys["tokenizer.ggml.token_type"][0] = 3  # no token is marked as the unknown one
    keys["tokenizer.ggml.scores"] += [0.0, 0.0]
    gemma = build_tokenizer(vocabulary(keys | {"tokenizer.ggml.add_space_prefix": False}))
    ids = gemma.encode("<|user|>the   end")
    assert [gemma._piece(each) for each in ids] == ["<|user|>", "the", "   ", "end"]
    assert decode(gemma, ids) == "the   end"
    phi = build_tokenizer(vocabulary(keys, "phi3"))
    assert phi.encode("<|user|>\nthe") == [first, phi.pieces()["▁the"]]
