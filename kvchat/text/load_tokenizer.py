"""Picks the tokenizer that a checkpoint's files call for. Only that one's library is imported."""

from pathlib import Path

from kvchat_weights import Checkpoint
from kvchat_weights.files import require_content

from .tokenizer import Tokenizer, read_settings


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.vocabulary is None:
        return load_tokenizer(checkpoint.folder)
    from .gguf_tokenizer import build_tokenizer

    return build_tokenizer(checkpoint.vocabulary)


def load_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        from .json_tokenizer import JsonTokenizer, read_core

        return JsonTokenizer(read_core(folder / "tokenizer.json"), read_settings(folder))
    from .sentencepiece_tokenizer import SentencePieceTokenizer

    path = require_content(folder / "tokenizer.model")
    return SentencePieceTokenizer(path.read_bytes(), read_settings(folder), str(path))
