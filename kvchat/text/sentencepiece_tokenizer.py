"""A SentencePiece tokenizer.model. The library decides the ids of all text between added tokens."""

from typing import Any

from sentencepiece import SentencePieceProcessor

from kvchat.core.tags import any_of
from kvchat_weights.files import damaged

from .tokenizer import Tokenizer

# The protobuf of `normalizer_spec { add_dummy_prefix: false }`. Appended to a model, it overrules that one field.
_NO_LEADING_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, settings: dict[str, Any], source: str) -> None:
        super().__init__(settings)
        if settings.get("add_prefix_space") is False:
            model += _NO_LEADING_SPACE
        core: Any = SentencePieceProcessor()
        try:
            core.load_from_serialized_proto(model)
        except (OSError, RuntimeError) as error:
            raise damaged(source, "no valid SentencePiece model") from error
        self._core = core
        self._after_token = core
        if settings.get("legacy") is False:  # only the text's very start gets a space before it
            self._after_token = SentencePieceProcessor(model_proto=model + _NO_LEADING_SPACE)
        self._pieces: dict[int, str] = dict(enumerate(core.id_to_piece(list(range(len(core))))))
        self._adds_bos = settings.get("add_bos_token") is not False
        self._adds_eos = settings.get("add_eos_token") is True
        for name, number in (("bos_token", core.bos_id()), ("eos_token", core.eos_id()), ("unk_token", core.unk_id())):
            if number >= 0:
                self.named.setdefault(name, self._pieces[number])

        configured = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
        controls = {number for number in self._pieces if core.is_control(number) or core.is_unknown(number)}
        self._pieces |= {number: token["content"] for number, token in configured.items()}
        declared = {number for number, piece in self._pieces.items() if piece in self.declared_special}
        self.special = frozenset(controls | declared)
        self.added = {self._pieces[number]: number for number in self.special | configured.keys()}
        self._added_pattern = any_of(self.added)
        self._eats_space_before = {token["content"] for token in configured.values() if token.get("lstrip")}
        self._eats_space_after = {token["content"] for token in configured.values() if token.get("rstrip")}

    def encode(self, text: str, mark: str = "") -> list[int]:
        parts = self._added_pattern.split(text)  # text, token, text, ... text
        for index in range(1, len(parts), 2):
            if parts[index] in self._eats_space_before:
                parts[index - 1] = parts[index - 1].rstrip()
            if parts[index] in self._eats_space_after:
                parts[index + 1] = parts[index + 1].lstrip()
        ids = self._encode_plain(self._core, parts[0], mark)
        for token, following in zip(parts[1::2], parts[2::2]):
            ids.append(self.added[token])
            ids += self._encode_plain(self._after_token, following, mark)
        return ids

    def _encode_plain(self, core: Any, text: str, mark: str) -> list[int]:
        ids: list[int] = core.encode(text.replace(mark, "") if mark else text)
        # The library matches user-defined pieces by itself, so it must not see a marked one whole.
        if mark and any(self._pieces[token] in self.added and not core.is_unknown(token) for token in ids):
            return [token for piece in text.split(mark) for token in core.encode(piece)]
        return ids

    def encode_raw(self, text: str) -> list[int]:
        ids = self.encode(text)
        bos = self.added.get(self.named.get("bos_token", ""))
        if self._adds_bos and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
        if self._adds_eos:
            ids += self.eos_ids
        return ids

    def pieces(self) -> dict[str, int]:
        return {piece: number for number, piece in self._pieces.items()}

    def _piece(self, token: int) -> str | None:
        return self._pieces.get(token)

    def _library_decode(self, ids: list[int]) -> str:
        if self._pieces[ids[-1]] in self.added:  # the library drops control pieces
            before = self._library_decode(ids[:-1]) if ids[:-1] else ""
            return before + self._pieces[ids[-1]].replace("▁", " ")
        return str(self._core.decode(ids))
