"""tokenizer.json, with the changes that transformers makes to it when loading."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from kvchat_weights.files import damaged, require_content

from .tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: dict[str, Any], family: str) -> None:
        super().__init__(settings)
        require_content(path)
        try:
            self._core: Any = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise damaged(path, error) from error
        self._core.no_truncation()
        self._core.no_padding()
        _follow_class(self._core, settings, family)
        self._add_configured_tokens(settings)
        known = self._core.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in known.items()}
        self.special = frozenset(n for n, token in known.items() if token.special)
        self._matched_after_normalizing = [token.content for token in known.values() if token.normalized]

    def _add_configured_tokens(self, settings: dict[str, Any]) -> None:
        known = {token.content: token for token in self._core.get_added_tokens_decoder().values()}
        for _, given in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
            flags = {flag: given[flag] for flag in _TOKEN_FLAGS if flag in given}
            if flags or given["content"] not in known:
                known[given["content"]] = AddedToken(given["content"], **flags)
        for text in self.declared_special:
            known.setdefault(text, AddedToken(text, special=True, normalized=False)).special = True
        self._core.add_tokens(list(known.values()))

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

    def decode(self, ids: list[int]) -> str:
        return str(self._core.decode([token for token in ids if token not in self.special]))

    def pieces(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    def knows(self, token: int) -> bool:
        return self._core.id_to_token(token) is not None

    def may_change(self, token: int) -> bool:
        """One bad byte turns its whole run of byte tokens into replacement characters."""
        return bool(re.fullmatch(r"<0x[0-9A-F]{2}>", self._core.id_to_token(token) or ""))


def _follow_class(core: Any, settings: dict[str, Any], family: str) -> None:
    """For some values of tokenizer_class, transformers keeps only the file's vocabulary and merges."""
    declared = "Qwen2Tokenizer" if family == "qwen2" else str(settings.get("tokenizer_class")).removesuffix("Fast")
    byte_level = b"ByteLevel" in (core.decoder.__getstate__() if core.decoder else b"")
    space = settings.get("add_prefix_space")
    if byte_level and declared == "GPT2Tokenizer":
        core.normalizer = None
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    elif byte_level and declared == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(add_prefix_space=bool(space), use_regex=False)]
        )
    elif not byte_level and declared in ("LlamaTokenizer", "CodeLlamaTokenizer") and family == "llama":
        legacy = settings.get("legacy") and declared == "LlamaTokenizer"
        scheme = "never" if space is False else "always" if legacy else "first"
        core.normalizer = None
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps if space is False else [*steps, decoders.Strip(" ", left=1)])
