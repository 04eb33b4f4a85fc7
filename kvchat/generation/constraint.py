"""Holds a reply to a grammar, by allowing only the tokens that fit it. llguidance does the matching."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvchat.core.errors import UsageError
from kvchat.text.tokenizer import Tokenizer

from .grammar import reason_of
from .sampling import Mask

MAX_DIGITS = 24  # in a row, in a JSON number that may end there. A small model can write zeros for ever.
_DIGITS = b"0123456789"
_SPECIAL_MARK = b"\xff"  # llguidance takes a token that begins with it for a control token. No UTF-8 has it.


class Speller:
    """A vocabulary as llguidance's TokenizerWrapper takes it.

    Every token is the bytes that it adds to a reply, so a control token is none, and is never allowed.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        spelled = [tokenizer.spell(token) if tokenizer.shows(token) else b"" for token in range(vocab_size)]
        self.tokens = [b"" if data.startswith(_SPECIAL_MARK) else data for data in spelled]
        # Which tokens end a reply depends on the request, so one past the vocabulary stands for them.
        self.tokens.append(b"<end>")
        self.eos_token_id = vocab_size
        self.special_token_ids = [vocab_size]
        self._ids = {data: token for token, data in enumerate(self.tokens[:-1]) if data}
        self._tokenize = lru_cache(maxsize=256)(self._tokenize_anew)
        self._line_break = len(tokenizer.encode("\n"))

    def __call__(self, text: str) -> list[int]:
        return self._tokenize(text)

    def _tokenize_anew(self, text: str) -> list[int]:
        """The model's own tokens for a text that a grammar forces, if they spell exactly that."""
        data = text.encode()
        encode = self._tokenizer.encode
        ids = encode(text)
        if not self._spells(ids, data):  # SentencePiece puts a space before a text
            ids = encode("\n" + text)[self._line_break :]
        return ids if self._spells(ids, data) else self.greedily(data)

    def _spells(self, ids: list[int], data: bytes) -> bool:
        pieces = [self.tokens[token] if token < self.eos_token_id else b"" for token in ids]
        return all(pieces) and b"".join(pieces) == data

    def greedily(self, data: bytes) -> list[int]:
        """As far as there are tokens for it."""
        ids = []
        start = 0
        while pieces := [piece for length in range(1, 17) if (piece := data[start : start + length]) in self._ids]:
            ids.append(self._ids[pieces[-1]])
            start += len(pieces[-1])
        return ids


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.speller = Speller(tokenizer, vocab_size)
        vocabulary = LLTokenizer(TokenizerWrapper(self.speller))
        self.drops_first_space = tokenizer.drops_first_space
        # As a text's first token, a run of spaces may lose more or less than the one that a grammar expects.
        self.unfit_at_first = [
            token
            for token, data in enumerate(self.speller.tokens)
            if self.drops_first_space and (data == b" " or b" " in data[1:])
            if tokenizer.bytes_of(token, is_first=True) != data.removeprefix(b" ")
        ]
        self.digit_tokens = [token for token, data in enumerate(self.speller.tokens) if data.isdigit()]

        @lru_cache(maxsize=16)
        def compiled(grammar: str) -> LLMatcher:
            return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

        self.compiled = compiled


class Constraint:
    """Each mask is computed as soon as its token is known, so a failure is that of its own request."""

    allowed: Mask

    def __init__(
        self, grammars: Grammars, grammar: str, eos_ids: Collection[int], before: bytes, is_json: bool
    ) -> None:
        """`before` is the reply's beginning, if the prompt has that."""
        self._grammars = grammars
        self._is_json = is_json
        self._digits = 0  # at the reply's end
        self._matcher = grammars.compiled(grammar).deep_copy()
        self._vocab_size = grammars.speller.eos_token_id
        self._eos_ids = [token for token in eos_ids if token < self._vocab_size]
        self._require_sound()
        if not self._matcher.consume_tokens(grammars.speller.greedily(before)):
            raise UsageError("The reply so far does not obey the constraint, so it cannot be continued. Ask anew.")
        self._compute_mask()
        if not before:
            self.allowed[grammars.unfit_at_first] = False

    @property
    def is_complete(self) -> bool:
        """Nothing can follow."""
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        if token in self._eos_ids:
            return
        self._matcher.consume_token(token)
        self._require_sound()
        if not self.is_complete:
            self._compute_mask()
            self._bound_number(token)

    def _bound_number(self, token: int) -> None:
        speller = self._grammars.speller
        data = speller.tokens[token]
        self._digits = len(data) - len(data.rstrip(_DIGITS)) + (self._digits if data.isdigit() else 0)
        if not self._is_json or self._digits < MAX_DIGITS:
            return
        is_in_text = self._matcher.validate_tokens(speller.greedily(b'"')) > 0
        without_digits = self.allowed.copy()
        without_digits[self._grammars.digit_tokens] = False
        if without_digits.any() and not is_in_text:
            self.allowed = without_digits

    def _compute_mask(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._require_sound()
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        for token in self._eos_ids:
            allowed[token] = allowed[self._vocab_size]
        self.allowed = allowed[: self._vocab_size]

    def _require_sound(self) -> None:
        """llguidance never raises: a matcher that has failed allows only the end."""
        if self._matcher.is_error():
            raise UsageError(f"Cannot enforce the constraint: {reason_of(self._matcher.get_error())}. Simplify it.")
