"""tokenizer.json, as it was published: that is what the model was trained with."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from kvchat_weights.files import damaged, require_content

from .tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: a printable one is itself, and the others are numbered from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def read_core(path: Path) -> tokenizers.Tokenizer:
    content = require_content(path).read_bytes()
    try:
        core: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise damaged(path, error) from error
    return core


class JsonTokenizer(Tokenizer):
    def __init__(self, core: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self._core: Any = core
        self._core.no_truncation()
        self._core.no_padding()
        self._add_configured_tokens(settings)
        known = self._core.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in known.items()}
        flagged = {number for number, token in known.items() if token.special}
        self.special = frozenset(flagged | {self.added[text] for text in self.declared_special})
        self._matched_after_normalizing = [token.content for token in known.values() if token.normalized]

    def _add_configured_tokens(self, settings: dict[str, Any]) -> None:
        """A fine-tuning may have added or flagged tokens in tokenizer_config.json alone."""
        known = {token.content for token in self._core.get_added_tokens_decoder().values()}
        tokens = {}
        for _, given in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
            flags = {flag: bool(given[flag]) for flag in _TOKEN_FLAGS if flag in given}
            if flags or given["content"] not in known:
                tokens[given["content"]] = AddedToken(given["content"], **flags)
        for text in self.declared_special:
            if text not in known:
                tokens.setdefault(text, AddedToken(text, special=True, normalized=False))
        self._core.add_tokens(list(tokens.values()))

    def encode(self, text: str, mark: str = "") -> list[int]:
        if not mark:
            return list(self._core.encode(text, add_special_tokens=False).ids)
        # Added tokens are matched first, and then a normalizer can drop the marks without a trace.
        # For tokens that are matched after normalizing, the marks must last until the text is split.
        remover: Any
        chain: Any
        if any(token[0] + mark + token[1:] in text for token in self._matched_after_normalizing):
            stage = "pre_tokenizer"
            remover = pre_tokenizers.Split(mark, "removed")
            chain = pre_tokenizers.Sequence
        else:
            stage = "normalizer"
            remover = normalizers.Replace(mark, "")
            chain = normalizers.Sequence
        original = getattr(self._core, stage)
        setattr(self._core, stage, remover if original is None else chain([remover, original]))
        try:
            return self.encode(text)
        finally:
            setattr(self._core, stage, original)

    def encode_raw(self, text: str) -> list[int]:
        framed = self._core.encode(text)
        ids: list[int] = framed.ids
        return ids[1:] if framed.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1] else ids

    def pieces(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    def _piece(self, token: int) -> str | None:
        piece: str | None = self._core.id_to_token(token)
        return piece

    def _library_decode(self, ids: list[int]) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def _partial_bytes(self, piece: str) -> bytes | None:
        if all(letter in _BYTE_OF for letter in piece):
            return super()._partial_bytes(piece) or bytes(_BYTE_OF[letter] for letter in piece)
        return None
