"""Holds a reply to a grammar, by allowing only the tokens that fit it. llguidance does the matching."""

import logging
import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvchat.core.errors import UsageError
from kvchat.text.sandbox import GRAMMAR_LIMITS
from kvchat.text.tokenizer import Tokenizer

from .escapes import Escapes
from .keys import Followers, KeyGuard, KeyTokens
from .mask import Mask
from .validate import reason_of

log = logging.getLogger(__name__)

_SPECIAL_MARK = b"\xff"  # llguidance takes a token that begins with it for a control token. No UTF-8 has it.
_NO_KEY_LEFT = "The reply could only go on by repeating a key. Ask again, or allow more keys in the schema."
# Where a valid value may go on as no grammar can: a number with very many digits or zeros, and a leap second.
_AT_A_LIMIT = re.compile(rb'(?<![\w".])([\d.]{15,}|0\.0{5,}\d*)\Z|23:59:\Z')
_LONGEST_NUMBER = 400
_UNLIKELY = math.log(0.5)
_LIMITS = LLParserLimits(verbose_errors=False, **GRAMMAR_LIMITS)


class TokenBytes:
    """A vocabulary as llguidance's TokenizerWrapper takes it.

    A token is spelled as the bytes that it adds to a reply. A control token adds none, so it is never allowed.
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

    def __call__(self, text: str) -> list[int]:
        return self._tokenize(text)

    def _tokenize_anew(self, text: str) -> list[int]:
        """The model's own tokens for a text that a grammar forces, if they spell exactly that."""
        data = text.encode()
        ids = self._tokenizer.encode_within(text)
        return ids if self._spells(ids, data) else self.greedily(data)

    def _spells(self, ids: list[int], data: bytes) -> bool:
        pieces = [self.tokens[token] if token < self.eos_token_id else b"" for token in ids]
        return all(pieces) and b"".join(pieces) == data

    def greedily(self, data: bytes) -> list[int]:
        """Takes the longest token that fits, again and again. It stops early if none spells the next byte."""
        ids = []
        start = 0
        while pieces := [piece for length in range(1, 17) if (piece := data[start : start + length]) in self._ids]:
            ids.append(self._ids[pieces[-1]])
            start += len(pieces[-1])
        return ids


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.token_bytes = TokenBytes(tokenizer, vocab_size)
        vocabulary = LLTokenizer(TokenizerWrapper(self.token_bytes))
        # As a text's first token, a run of spaces may lose more or less than the one that a grammar expects.
        self.unfit_at_first = [
            token
            for token, data in enumerate(self.token_bytes.tokens)
            if tokenizer.drops_first_space and (data == b" " or b" " in data[1:])
            if tokenizer.bytes_of(token, is_first=True) != data.removeprefix(b" ")
        ]

        @lru_cache(maxsize=16)
        def compiled(grammar: str) -> LLMatcher:
            return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)

        self.compiled = compiled

    @cached_property
    def key_tokens(self) -> KeyTokens:
        return KeyTokens(self.token_bytes.tokens[:-1])

    @cached_property
    def escapes(self) -> Escapes:
        return Escapes(self.token_bytes.tokens[:-1], self.token_bytes.greedily)


def followers_in(grammar: str) -> Followers:
    matcher = _bytewise(grammar).deep_copy()
    taken = b""

    def followers(text: bytes) -> set[int]:
        nonlocal taken
        shared = len(commonprefix([taken, text]))  # noqa: RUF071 (these are no paths)
        matcher.rollback(len(taken) - shared)
        taken = text[: shared + matcher.try_consume_tokens(list(text[shared:]))]
        if taken != text:
            return set()
        return {byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias}

    return followers


@lru_cache(maxsize=16)
def _bytewise(grammar: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS)


class Constraint:
    """One reply's place in a grammar. Each mask is computed ahead, so a failure ends this request and no batch."""

    allowed: Mask
    discouraged: Sequence[int] = ()  # allowed, but others say the same more plainly

    def __init__(
        self,
        grammars: Grammars,
        grammar: str,
        eos_ids: Collection[int],
        before: bytes,
        keys: KeyGuard | None,
        check: Callable[[str], None],
    ) -> None:
        """`before` is the reply's beginning, if the prompt has that. `check` is given the finished reply."""
        self._tokens = grammars.token_bytes.tokens
        self._keys = keys
        self._escapes = grammars.escapes if keys else None
        self._check = check
        self._probes = grammars.token_bytes.greedily(b"6") + grammars.token_bytes.greedily(b"e") if keys else []
        self._last_logprob = 0.0
        self._text = bytearray(before)
        self._matcher = grammars.compiled(grammar).deep_copy()
        self._vocab_size = grammars.token_bytes.eos_token_id
        self._eos_ids = [token for token in eos_ids if token < self._vocab_size]
        self._require_sound()
        if not self._matcher.consume_tokens(grammars.token_bytes.greedily(before)) or (keys and not keys.push(before)):
            raise UsageError("The reply so far does not obey the constraint, so it cannot be continued. Ask anew.")
        self._compute_mask()
        for token in () if before else grammars.unfit_at_first:
            self.allowed[token] = False

    @property
    def is_complete(self) -> bool:
        """Nothing can follow."""
        return self._matcher.is_stopped()

    def advance(self, token: int, logprob: float = -math.inf) -> None:
        """`logprob` is the model's own, before the mask."""
        if min(logprob, self._last_logprob) < _UNLIKELY:  # one token may hold several digits, and so meet a limit early
            self._warn_at_limit()
        self._last_logprob = logprob
        if token not in self._eos_ids:
            self._matcher.consume_token(token)
            self._require_sound()
            self._text += self._tokens[token]
            if self._keys and not self._keys.push(self._tokens[token]):
                raise UsageError(_NO_KEY_LEFT)
        if token in self._eos_ids or self.is_complete:
            self._check(self._text.decode(errors="replace"))
        else:
            self._compute_mask()

    def _warn_at_limit(self) -> None:
        """Says so, once, if the model may have been kept from another digit or an exponent."""
        if all(self.allowed[token] for token in self._probes) or self._text[-1:] not in b"0123456789:":
            return
        if value := _AT_A_LIMIT.search(self._text, max(len(self._text) - _LONGEST_NUMBER, 0)):
            log.warning(
                "A value in the reply met a limit at %s, and may not be what the model meant.", value[0].decode()
            )
            self._probes = []

    def _compute_mask(self) -> None:
        allowed = self.allowed = Mask(self._matcher.compute_bitmask(), self._vocab_size)
        self._require_sound()
        for token in self._eos_ids:
            allowed[token] = allowed[self._vocab_size]
        allowed[self._vocab_size] = False
        if self._keys and self._keys.restrict(allowed) and allowed.is_empty:
            raise UsageError(_NO_KEY_LEFT)
        if self._escapes:
            self.discouraged = self._escapes.needless(self.allowed, self._matcher)

    def _require_sound(self) -> None:
        """llguidance never raises: a matcher that has failed allows only the end."""
        if self._matcher.is_error():
            raise UsageError(f"Cannot enforce the constraint: {reason_of(self._matcher.get_error())}. Simplify it.")
