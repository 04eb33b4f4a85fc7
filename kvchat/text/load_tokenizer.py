"""Picks the tokenizer that a checkpoint's files call for. Only that one's library is imported."""

from pathlib import Path

from .tokenizer import Tokenizer, read_settings


def load_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        from .json_tokenizer import JsonTokenizer

        return JsonTokenizer(folder / "tokenizer.json", read_settings(folder))
    from .sentencepiece_tokenizer import SentencePieceTokenizer

    return SentencePieceTokenizer(folder / "tokenizer.model", read_settings(folder))
