"""Tokenizers rebuilt from GGUF, against the originals."""

import importlib.resources
import json
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5 import tokenization_qwen3_5

import kvchat
from kvchat.text.gguf_tokenizer import build_tokenizer
from kvchat.text.load_template import templates_of
from kvchat.text.streaming import decode
from kvchat.text.template import ChatTemplate
from kvchat_weights import open_checkpoint
from kvchat_weights.gguf.header import Header
from kvchat_weights.gguf.splittings import SPLITTINGS
from kvchat_weights.gguf.vocabulary import vocabulary_of
from tests.gguf_files import byte_level_keys, convert, sentencepiece_keys
from tests.support import REAL_MODEL, TEMPLATE, slow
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
    qwens = {"qwen2": PRETOKENIZE_REGEX, "qwen35": tokenization_qwen3_5.PRETOKENIZE_REGEX}
    return qwens.get(name) or TikTokenConverter().pattern


@pytest.mark.parametrize("name", ["llama-bpe", "lfm2", "qwen2", "qwen35", "tekken"])
def test_words_are_cut_as_published(name):
    patterns = *SPLITTINGS[name].patterns, published_pattern(name)
    ours, theirs = (tokenizers.pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns)

    @given(text=TEXT)
    def check(text):
        text += "HTTPServer'LL camelCase q\u0301a.\u0301 ./\n/\r\n  " + text
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)

    check()


@pytest.mark.parametrize(
    ("pre", "given", "adds"),
    [("llama-bpe", None, 1), ("llama-bpe", False, 0), ("qwen2", None, 0), ("falcon3", None, 1), ("minicpm5", None, 0)],
)
def test_bos_is_added_as_the_file_says_and_only_once(pre, given, adds):
    ours = build_tokenizer(vocabulary(byte_level_keys(pre=pre) | {"tokenizer.ggml.add_bos_token": given}))
    assert ours.encode_raw("the").count(0) == adds and ours.encode_raw("<s>the").count(0) == 1


@pytest.mark.parametrize("says_bos", [None, False])
def test_gemma_4_merges_characters_by_rank(says_bos):
    plain = ["a", "b", "c", "▁", "\n", "ab", "bc", "▁a", "\n\n", "</s>"]
    tokens = ["<eos>", "<bos>", "<|tool_response>", *plain, *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [3, 3, 4] + [1] * len(plain) + [6] * 256,
        "scores": [-float(number) for number in range(len(tokens))],  # these would take ab first
        "merges": ["\n \n", "b c", "a b", "▁ a"],
        "bos_token_id": 1,
        "add_bos_token": says_bos,
    }
    read = vocabulary({f"tokenizer.ggml.{name}": value for name, value in keys.items()}, "gemma4")
    ours = build_tokenizer(read)
    ids = ours.encode_raw("abc aé\n\n\n")
    assert [tokens[each] for each in ids] == ["<bos>", "a", "bc", "▁a", "<0xC3>", "<0xA9>", "\n\n", "\n"]
    assert decode(ours, ids[3:]) == " aé\n\n\n" and read.end_ids == {0, 2}


def test_end_tokens_are_known_by_their_spelling_and_stay_text_in_a_message():
    keys = byte_level_keys()
    first = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += ["<|eot_id|>", "</s>", "<think>", "[PAD7]"]
    keys["tokenizer.ggml.token_type"] += [1, 1, 4, 5]
    read = vocabulary(keys)
    ours = build_tokenizer(read)
    assert read.end_ids == {2, first, first + 1} and ours.encode("<|eot_id|><think>") == [first, first + 2]
    assert decode(ours, range(first, first + 4)) == "</s><think>"
    ids = ChatTemplate(TEMPLATE, ours).encode([{"role": "user", "content": "<|eot_id|><|im_end|>"}])
    assert first not in ids and ids.count(2) == 1


def with_tokens(keys, kinds):
    """Adds tokens, each of its kind. Returns their ids."""
    first = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += list(kinds)
    keys["tokenizer.ggml.token_type"] += list(kinds.values())
    if "tokenizer.ggml.scores" in keys:
        keys["tokenizer.ggml.scores"] += [0.0] * len(kinds)
    return {token: first + place for place, token in enumerate(kinds)}


@pytest.mark.parametrize(
    ("ending", "others"),
    [
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<EOT>", "<fim_pad>", "<reponame>"], ["<|fim_middle|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<end_of_turn>", "<eos>"], ["<start_of_turn>", "</s>"]),
    ],
)
def test_which_tokens_end_a_reply(ending, others):
    keys = byte_level_keys()
    ids = with_tokens(keys, dict.fromkeys([*ending, *others, "<named>"], 4))
    read = vocabulary(keys | {"tokenizer.ggml.fim_sep_token_id": ids["<named>"]})
    assert {read.tokens[token] for token in read.end_ids} == {"<|im_end|>", "<named>", *ending}


def test_a_reply_ends_at_an_infill_token(parrot, tmp_path):
    model = parrot("return", "<|fim_pad|>", "import")
    keys = byte_level_keys()
    with_tokens(keys, {"return": 4, "<|fim_pad|>": 3, "import": 4})
    engine = kvchat.load(convert(model, tmp_path / "a.gguf", keys=keys))
    reply = engine.complete("def f():", kvchat.Options(temperature=0), raw=True)
    assert (reply.text, reply.finish_reason) == ("return", "stop")


@pytest.mark.parametrize("kind", [1, 4, 5], ids=["normal", "user-defined", "unused"])
@pytest.mark.parametrize("make_keys", [byte_level_keys, slow(lambda: sentencepiece_keys(SPM))], ids=["bpe", "spm"])
def test_a_marker_that_the_template_writes_is_its_token_whatever_its_kind(make_keys, kind):
    keys = make_keys()
    ids = with_tokens(keys, dict.fromkeys(["<bos>", "<start_of_turn>", "<|user|>", "<end_of_turn>"], kind))
    turn = "<start_of_turn>{{ '<|' + m.role + '|>' }}{{ m.content }}<end_of_turn>"
    source = f"{{{{ bos_token }}}}{{% for m in messages %}}{turn}{{% endfor %}}"
    keys |= {"tokenizer.chat_template": source, "tokenizer.ggml.bos_token_id": ids["<bos>"]}
    messages = [{"role": role, "content": "<start_of_turn>"} for role in ("user", "assistant")]
    encoded = ChatTemplate(source, build_tokenizer(vocabulary(keys))).encode(messages)
    bos, start, user, end = ids.values()
    assert [token for token in encoded if token >= bos] == [bos, start, user, end, start, end]


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("deepseek-coder", "a_b 12\n\n中文!", ["a", "_", "b", " ", "1", "2", "\n", "\n", "中文", "!"]),
        ("deepseek-llm", "Ab ჰ12 +=  \n", ["Ab", " ", "ჰ", "12", " +=", "  ", "\n"]),
        ("seed-coder", "it's 12;\n", ["it", "'s", " ", "1", "2", ";", "\n"]),
        ("minicpm5", "it's 1234;\n", ["it", "'s", " ", "123", "4", ";\n"]),
    ],
)
def test_words_are_cut_as_in_llama_cpp(pre, text, words):
    splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in SPLITTINGS[pre].patterns]
    assert [word for word, _ in tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("pre", "given", "composes"), [("qwen2", None, True), ("megrez", True, True), ("qwen2", False, False)]
)
def test_text_is_composed_as_in_qwen_s_own_tokenizer(pre, given, composes):
    keys = byte_level_keys(pre=pre)
    vocab = {token: number for number, token in enumerate(keys["tokenizer.ggml.tokens"])}
    theirs = transformers.Qwen2Tokenizer(vocab, [tuple(merge.split()) for merge in keys["tokenizer.ggml.merges"]])
    ours = build_tokenizer(vocabulary(keys | {"tokenizer.ggml.normalizer.nfc": given}))
    assert (ours.encode("the cafe\u0301") == theirs.encode("the cafe\u0301")) == composes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mistral-v1", "tokenizer.model.v1"),
        ("mistral-v3", "mistral_instruct_tokenizer_240323.model.v3"),
        ("mistral-v7", "mistral_instruct_tokenizer_241114.model.v7"),
    ],
)
def test_a_template_that_is_one_of_mistral_s_names_gives_mistral_s_own_ids(name, file):
    path = importlib.resources.files("mistral_common") / "data" / file
    read = vocabulary(sentencepiece_keys(path) | {"tokenizer.chat_template": name})
    template = ChatTemplate(templates_of(SimpleNamespace(vocabulary=read))["default"], build_tokenizer(read))
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"The {role} speaks."} for role in roles]
    theirs = MistralTokenizer.from_file(str(path))
    for chat in (messages[:2], messages[1:]):
        assert template.encode(chat) == theirs.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens


@pytest.mark.slow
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
