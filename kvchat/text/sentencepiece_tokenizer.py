"""A SentencePiece tokenizer.model. The library decides the ids of all text between added tokens."""

from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from kvchat_weights.files import damaged, require_content

from .tokenizer import Tokenizer, any_of


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        try:
            core: Any = SentencePieceProcessor(model_file=str(require_content(path)))
        except (OSError, RuntimeError) as error:
            raise damaged(path, "not a SentencePiece model") from error
        self._core = self._after_token = core
        if settings.get("legacy") is False:  # only the text's very start gets a space before it
            self._after_token = SentencePieceProcessor(model_file=str(path))
            self._after_token.override_normalizer_spec(add_dummy_prefix=False)
        self._pieces: dict[int, str] = dict(enumerate(core.id_to_piece(list(range(len(core))))))
        self._add_bos = settings.get("add_bos_token") is not False
        for name, number in (("bos_token", core.bos_id()), ("eos_token", core.eos_id()), ("unk_token", core.unk_id())):
            if number >= 0:
                self.named.setdefault(name, self._pieces[number])

        configured = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
        controls = {n for n in self._pieces if core.is_control(n) or core.is_unknown(n)}
        self._pieces |= {number: token["content"] for number, token in configured.items()}
        declared = {number for number, piece in self._pieces.items() if piece in self.declared_special}
        self.special = frozenset(controls | declared | {n for n, token in configured.items() if token.get("special")})
        self.added = {self._pieces[number]: number for number in self.special | configured.keys()}
        self._added_pattern = any_of(self.added)

    def encode(self, text: str, mark: str = "") -> list[int]:
        ids = []
        for index, part in enumerate(self._added_pattern.split(text)):
            core = self._after_token if index else self._core
            if index % 2:
                ids.append(self.added[part])
                continue
            plain = core.encode(part.replace(mark, "") if mark else part)
            # The library matches user-defined pieces by itself, so it must not see a marked one whole.
            if mark and any(self._pieces[token] in self.added and not core.is_unknown(token) for token in plain):
                plain = [token for piece in part.split(mark) for token in core.encode(piece)]
            ids += plain
        return ids

    def encode_raw(self, text: str) -> list[int]:
        ids = self.encode(text)
        bos = self.added.get(self.named.get("bos_token", ""))
        return [bos, *ids] if self._add_bos and bos is not None and ids[:1] != [bos] else ids

    def decode(self, ids: list[int]) -> str:
        shown = [self._pieces[token] for token in ids if token in self._pieces and token not in self.special]
        return str(self._core.decode_pieces(shown)) if shown else ""

    def pieces(self) -> dict[str, int]:
        return {piece: number for number, piece in self._pieces.items()}

    def knows(self, token: int) -> bool:
        return token in self._pieces
