"""Rebuilds, from a GGUF file's vocabulary, the tokenizer that it was taken from."""

import struct
from typing import TYPE_CHECKING, Any

from kvchat_weights.files import damaged
from kvchat_weights.gguf.splittings import Splitting
from kvchat_weights.gguf.vocabulary import Kind, Vocabulary

from .tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

_MATCHED_FIRST = frozenset({Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED})
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # even where other controls eat those after them


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    settings = _settings(vocabulary)
    if vocabulary.splitting is None:
        from .sentencepiece_tokenizer import SentencePieceTokenizer

        return SentencePieceTokenizer(_sentencepiece_model(vocabulary), settings, vocabulary.source)
    from .json_tokenizer import JsonTokenizer

    try:
        core = _bpe(vocabulary, vocabulary.splitting)
    except Exception as error:  # the library raises nothing more specific
        raise damaged(vocabulary.source, f"in its tokenizer: {error!s:.200}") from error
    return JsonTokenizer(core, settings)


def _settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """As tokenizer_config.json has them."""
    added = {}
    for number, kind in enumerate(vocabulary.kinds):
        if kind in _MATCHED_FIRST and (token := vocabulary.tokens[number]):
            added[str(number)] = {
                "content": token,
                "special": kind != Kind.USER_DEFINED,
                "normalized": False,
                "rstrip": vocabulary.controls_eat_spaces and token not in _KEEP_SPACES,
            }
    # Where a file names a plain token, as some do for padding, it must not become a control.
    named = {name: vocabulary.tokens[number] for name, number in vocabulary.named.items() if str(number) in added}
    return named | {
        "added_tokens_decoder": added,
        "add_bos_token": vocabulary.adds_bos,
        "add_eos_token": vocabulary.adds_eos,
        "add_prefix_space": vocabulary.adds_space,
    }


def _bpe(vocabulary: Vocabulary, splitting: Splitting) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    entries = enumerate(zip(vocabulary.tokens, vocabulary.kinds))
    ids = {token: number for number, (token, kind) in entries if kind != Kind.UNUSED}
    merges: Any = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    model = models.BPE(
        ids, merges, ignore_merges=splitting.takes_whole_words, byte_fallback=not splitting.is_byte_level
    )
    core = Tokenizer(model)
    if vocabulary.applies_nfc:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling: pre_tokenizers.PreTokenizer
    if splitting.is_byte_level:
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
    else:
        spelling = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])

    def framing(name: str, is_added: bool) -> list[tuple[str, int]]:
        return [(name, vocabulary.named[name])] if is_added and name in vocabulary.named else []

    before = framing("bos_token", vocabulary.adds_bos)
    after = framing("eos_token", vocabulary.adds_eos)
    frame = [*dict(before), "$A", *dict(after)]
    core.post_processor = processors.TemplateProcessing(single=frame, special_tokens=before + after)
    return core


# SentencePiece reads a model only as a protobuf. The numbers are the fields of sentencepiece_model.proto.


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _whole(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


_SCORE_AND_KIND = struct.Struct("<BfBB")  # fields 2 and 3 of a piece, each after its tag


def _sentencepiece_model(vocabulary: Vocabulary) -> bytes:
    # Added tokens are found before the library is asked, so it must not find them again. It demands one unknown.
    in_library: dict[int, int] = {Kind.USER_DEFINED: Kind.UNUSED, Kind.UNKNOWN: Kind.CONTROL}
    kinds = [in_library.get(kind, kind) for kind in vocabulary.kinds]
    kinds[vocabulary.named.get("unk_token", 0)] = Kind.UNKNOWN
    pieces = []
    for number, (token, score, kind) in enumerate(zip(vocabulary.tokens, vocabulary.scores, kinds)):
        text = _nested(1, (token or f"[EMPTY_{number}]").encode())
        pieces.append(_nested(1, text + _SCORE_AND_KIND.pack(2 << 3 | 5, score, 3 << 3, kind)))
    is_bpe = _whole(3, 2)
    falls_back_on_bytes = _whole(35, Kind.BYTE in kinds)
    keeps_all_spaces = _whole(4, False)
    return b"".join(pieces) + _nested(2, is_bpe + falls_back_on_bytes) + _nested(3, keeps_all_spaces)
