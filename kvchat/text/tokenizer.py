"""What all tokenizers share: the checkpoint's settings, and keeping control tokens out of plain text."""

import re
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from kvchat.core.errors import UsageError
from kvchat.core.tags import any_of
from kvchat_weights.files import damaged, read_json

from .calls import REPLY_TAGS, header_tags

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_MARKS = range(0xE01EF, 0x80, -1)  # from the last printable one, since a list prints the others as escapes


def unused_mark(text: str) -> str:
    used = set(text)
    for mark in map(chr, _MARKS):
        if mark not in used and mark.isprintable():
            return mark
    raise UsageError("The text has every character of Unicode, and one must be left over. Split it.")


def marked(text: str, controls: re.Pattern[str], mark: str) -> str:
    """With the mark inside each control token, so that encode() reads that as text."""
    return controls.sub(lambda hit: hit[0][0] + mark + hit[0][1:], text)


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the two older files merged in where transformers would read them."""
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
        added = read_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {str(number): {"content": text} for text, number in added.items()}
    if not _are_added_tokens(settings["added_tokens_decoder"]):
        raise damaged(folder / "tokenizer_config.json", "its added tokens are malformed")
    return settings


def _are_added_tokens(tokens: object) -> bool:
    if not isinstance(tokens, dict):
        return False
    for number, token in tokens.items():
        if not (number.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str)):
            return False
    return True


def _content(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


class Tokenizer(ABC):
    added: dict[str, int]  # tokens that are matched in the text before it is split
    special: frozenset[int]  # those of them that control the model

    def __init__(self, settings: dict[str, Any]) -> None:
        self.named = {name: _content(settings[name]) for name in NAMED_TOKENS if settings.get(name)}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            extra = list(extra.values())
        if not isinstance(extra, list):
            extra = [extra]
        flagged = [token for token in settings["added_tokens_decoder"].values() if token.get("special")]
        self.declared_special = [text for text in map(_content, (*self.named.values(), *extra, *flagged)) if text]
        self._bytes: dict[tuple[int, bool], bytes] = {}

    @abstractmethod
    def encode(self, text: str, mark: str = "") -> list[int]:
        """Reads control tokens as tokens, except those with `mark` inside. Marks are dropped."""

    @abstractmethod
    def encode_raw(self, text: str) -> list[int]:
        """With whatever the checkpoint puts before a text, BOS as a rule, but only once."""

    @abstractmethod
    def pieces(self) -> dict[str, int]: ...

    @abstractmethod
    def _piece(self, token: int) -> str | None:
        """None beyond the tokenizer's vocabulary; a model's is often padded."""

    @abstractmethod
    def _library_decode(self, ids: list[int]) -> str:
        """Special tokens included."""

    def _partial_bytes(self, piece: str) -> bytes | None:
        """Of a token that begins or ends inside a character."""
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return None

    @cached_property
    def special_texts(self) -> frozenset[str]:
        return frozenset(text for text, number in self.added.items() if number in self.special)

    def encode_as_text(self, text: str, controls: re.Pattern[str] | None = None) -> list[int]:
        """None of those tokens in it is read as one. By default they are the special ones."""
        controls = controls or any_of(self.special_texts)
        mark = unused_mark(text) if controls.search(text) else ""
        return self.encode(marked(text, controls, mark), mark)

    @cached_property
    def first_ids(self) -> list[int]:
        """What encode_raw() puts before a text."""
        framed = self.encode_raw("a")
        return framed[: framed.index(self.encode("a")[0])]

    def encode_within(self, text: str) -> list[int]:
        """For the middle of a text, so without the space that SentencePiece puts before one."""
        ids = self.encode(text)
        if b"".join(map(self.bytes_of, ids)) == text.encode():
            return ids
        return self.encode("\n" + text)[len(self.encode("\n")) :]

    @cached_property
    def hidden(self) -> dict[int, str]:
        """The control tokens that are no part of a reply's text."""
        controls = {number: text for text, number in self.added.items() if number in self.special}
        shown = REPLY_TAGS | header_tags(self.added)
        return {number: text for number, text in controls.items() if text not in shown}

    def shows(self, token: int) -> bool:
        return token not in self.hidden and self._piece(token) is not None

    def bytes_of(self, token: int, is_first: bool = False) -> bytes:
        """As spell(), but remembered."""
        if (token, is_first) not in self._bytes:
            self._bytes[token, is_first] = self.spell(token, is_first)
        return self._bytes[token, is_first]

    def spell(self, token: int, is_first: bool = False) -> bytes:
        """The token's bytes. Decoders may drop a first token's leading space, so any other is put after a letter."""
        piece = self._piece(token)
        if piece is None:
            return b""
        before, text_before = ([], "") if is_first else self._letter
        text = self._library_decode([*before, token]).removeprefix(text_before)
        partial = self._partial_bytes(piece) if "\ufffd" in text else None
        return partial or text.encode()

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self.encode("a")[-1:]
        return ids, self._library_decode(ids) if ids else ""

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether decoding drops the space before a text's first word, as SentencePiece does."""
        return any(self.spell(token, is_first=True) != self.spell(token) for token in self.encode("a the"))

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces()))

    @property
    def eos_ids(self) -> frozenset[int]:
        token = self.added.get(self.named.get("eos_token", ""))
        return frozenset(() if token is None else (token,))
