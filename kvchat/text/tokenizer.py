"""What all tokenizers share: the checkpoint's settings, and keeping control tokens out of plain text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from kvchat_weights.files import read_json

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the two older files merged in where transformers would read them."""
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
        added = read_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {str(number): {"content": text} for text, number in added.items()}
    return settings


def _content(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, as one group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Tokenizer(ABC):
    added: dict[str, int]  # tokens that are matched in the text before it is split
    special: frozenset[int]  # those of them that are never shown

    def __init__(self, settings: dict[str, Any]) -> None:
        self.named = {name: _content(settings[name]) for name in NAMED_TOKENS if settings.get(name)}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        listed = extra.values() if isinstance(extra, dict) else extra
        self.declared_special = [*self.named.values(), *map(_content, listed)]

    @abstractmethod
    def encode(self, text: str, mark: str = "") -> list[int]:
        """Reads control tokens as tokens, except those with `mark` inside. Marks are dropped."""

    @abstractmethod
    def encode_raw(self, text: str) -> list[int]:
        """With whatever the checkpoint puts before a text, BOS as a rule, but only once."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Leaves out special tokens."""

    @abstractmethod
    def pieces(self) -> dict[str, int]: ...

    @abstractmethod
    def knows(self, token: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""

    def may_change(self, token: int) -> bool:
        """Whether later tokens can change how this one decodes, even if it looks complete."""
        return False

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces()))

    @property
    def eos_ids(self) -> frozenset[int]:
        token = self.added.get(self.named.get("eos_token", ""))
        return frozenset(() if token is None else (token,))
