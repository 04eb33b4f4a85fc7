"""Picks the tokenizer that a checkpoint's files call for. Only that one's library is imported."""

from pathlib import Path

from kvchat_weights.files import damaged

from .tokenizer import Tokenizer, read_settings


def load_tokenizer(folder: Path, family: str) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").exists():
            from .json_tokenizer import JsonTokenizer

            return JsonTokenizer(folder / "tokenizer.json", read_settings(folder), family)
        from .sentencepiece_tokenizer import SentencePieceTokenizer

        return SentencePieceTokenizer(folder / "tokenizer.model", read_settings(folder))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder / "tokenizer_config.json", "its added tokens are malformed") from error
