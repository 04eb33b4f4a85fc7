"""One reply, from its prompt's ids to its last piece of text."""

import math
from typing import TYPE_CHECKING

from kvchat.cache.reuse import Claim
from kvchat.cache.seats import Owner
from kvchat.core.errors import ModelError, UsageError
from kvchat.core.naming import naming
from kvchat.text.parsing import Layout
from kvchat_weights.arrays import Array

from .bans import Bans
from .constraints.mask import Mask
from .drafting import Acceptance
from .ending import Ending, ReplyText
from .options import Options
from .reasoning_budget import ReasoningBudget
from .sampling import Sampler
from .scoring import Likeliest, Score

if TYPE_CHECKING:
    from .constraints.constraint import Constraint


class SharedPrompt:
    """Joins the samples of one prompt, so that they need one prefill between them."""

    logits: Array | None = None  # [1, vocab], after the prompt's last token


class Request:
    def __init__(self, prompt_ids: list[int], options: Options, ending: Ending, bans: Bans, sample: int = 0) -> None:
        self.prompt_ids = prompt_ids
        self.max_tokens = ending.max_tokens
        self.sampler = Sampler(options, prompt_ids, sample)
        self.acceptance = Acceptance()
        self.salt = options.cache_salt
        self.owner: Owner | None = None
        self.shared_prompt: SharedPrompt | None = None
        self.protected_tokens = 0  # the system prompt's, which a strategy that drops rows should spare
        self.file_ends: tuple[int, ...] = ()  # in the prompt, if the strategy heeds them
        self.marks: tuple[int, ...] = ()  # where later prompts may part from this one, the likeliest first
        self.lasting_tokens = 0  # how many of the prompt's first ones are worth keeping on disk
        self.follows_on = False  # it adds to its owner's last request, and takes nothing back
        self.layout = Layout()
        self.constraint: Constraint | None = None
        self.reasoning_budget: ReasoningBudget | None = None
        self.top_count = options.top_logprobs
        # For each prompt token but the first, as far as the prefill has come. Samples share one list.
        self.prompt_scores: list[Score] | None = [] if options.prompt_logprobs else None
        self._ending = ending
        self._bans = bans

        self.tokens = list(prompt_ids)  # the prompt, then the reply
        self.logprobs: list[float] = []
        self.likeliest: list[Likeliest] = []
        self.pieces: list[str] = []  # one for each token
        self._text = ReplyText(ending)
        self.next_logits: Array | None = None  # [vocab], if the last token has been through the model already

        self.error: Exception | None = None
        self.is_abandoned = False  # nobody will read it
        self.ticket = (0, 0)  # its turn, and its place among all. The lower, the better its claim to a shared pool
        self.prioritized_at = 0  # how many tokens it had when its reader last waited for one
        self.seated_at = 0  # how many it had when it last got a seat
        self.was_dropped = False  # it has lost both its seat and its keys and values
        self.prefilled_tokens = 0  # how far the prefill has come
        self.computed_tokens = 0  # how many of the prompt's went through the model
        self.tried_tokens = 0  # how many have gone through it in trials
        self.forgotten_tokens = 0  # how many had been evicted when it last left its seat
        self.strategy = ""  # the name of the last strategy that ran it
        self.prefill_s = 0.0
        self.decode_s = 0.0
        self._pieces_read = 0

    @property
    def finish_reason(self) -> str | None:
        return self._text.finish_reason

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    @property
    def allowed_tokens(self) -> Mask | None:
        if self.reasoning_budget and (closing := self.reasoning_budget.allowed):
            return closing  # every grammar lets reasoning end at any character
        allowed = self._bans.allowed_after(self.tokens, is_first=not self.reply_length)
        if self.constraint is None:
            return allowed
        return self.constraint.allowed if allowed is None else allowed & self.constraint.allowed

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < len(self.prompt_ids) - 1

    @property
    def reusable_length(self) -> int:
        """How many may come from the cache. It has no logits, so the last token and unscored ones are computed."""
        return len(self.prompt_scores or ()) if self.is_scoring else len(self.tokens) - 1

    def claim(self, most: int) -> Claim:
        return Claim(
            self.tokens,
            most,
            self.owner,
            self.salt,
            self.protected_tokens,
            len(self.prompt_ids),
            self.follows_on,
            self.lasting_tokens,
            self.file_ends,
            self.marks,
        )

    def length_after(self, more: int) -> int:
        """Of its text, at most, with so many more tokens."""
        return min(len(self.tokens) + more, len(self.prompt_ids) + self.max_tokens)

    @property
    def reply_length(self) -> int:
        return len(self.logprobs)

    @property
    def reply_ids(self) -> list[int]:
        return self.tokens[len(self.prompt_ids) :]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def cached_tokens(self) -> int:
        if not self.reply_length:
            return 0
        return max(len(self.prompt_ids) - self.computed_tokens, 0)

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    # Writing.

    def accept(self, token: int, logprob: float, likeliest: Likeliest) -> None:
        self.next_logits = None
        if not math.isfinite(logprob):
            self.fail_on_nan()
            return
        if self.constraint:
            try:
                self.constraint.advance(token, logprob)
            except UsageError as error:
                self.error = error
                return
            self.sampler.discouraged = self.constraint.discouraged
        if self.reasoning_budget:
            self.reasoning_budget.advance(token)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.likeliest.append(likeliest)
        self.pieces.append(self._text.push(token, completes=bool(self.constraint and self.constraint.is_complete)))

    def fail_on_nan(self) -> None:
        self.error = ModelError(
            naming("The model produced NaN or infinite logits. Try {kv_dtype:f32}, or check the weights.")
        )

    def interrupt(self) -> None:
        """Ends the reply where its reader stands. Steps taken for other requests may have run it further."""
        if self._pieces_read < self.reply_length:
            del self.tokens[len(self.prompt_ids) + self._pieces_read :]
            del self.logprobs[self._pieces_read :]
            del self.likeliest[self._pieces_read :]
            self.next_logits = None
            self._text = ReplyText(self._ending)
            self.pieces = list(map(self._text.push, self.reply_ids))
        if self.finish_reason is None:
            self.pieces.append(self._text.finish("interrupted"))

    # Reading.

    @property
    def has_unread_text(self) -> bool:
        return any(self.pieces[index] for index in range(self._pieces_read, len(self.pieces)))

    def take_all_text(self) -> str:
        text = "".join(self.pieces[self._pieces_read :])
        self._pieces_read = len(self.pieces)
        return text

    def take_new_text(self) -> str:
        """The next piece that is not empty, or "" if there is none yet."""
        text = ""
        while not text and self._pieces_read < len(self.pieces):
            text = self.pieces[self._pieces_read]
            self._pieces_read += 1
        if self.is_done and not self.has_unread_text:
            self._pieces_read = len(self.pieces)
        return text
