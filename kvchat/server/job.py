"""One request's replies, on the model's thread."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from kvchat import Completion, Delta, Engine, Stream

from .api_request import NO_LIMIT, PROTOCOL_SAMPLING, ApiRequest
from .errors import ApiError
from .fitting import fitted, truncated

MAX_LOGPROBS = 1_000_000  # in one answer, where each takes about 300 bytes of memory
_LIKELY_TOKENS = 4096  # of a reply that has no limit


@dataclass(frozen=True)
class Summary:
    """Samples share their prompt, so it counts once."""

    prompt_tokens: int
    cached_tokens: int
    written_tokens: int
    first: Completion
    is_cut_short: bool  # the first reply is, by a limit
    stop_string: str | None  # that ended it, if the request gave that one


@dataclass(frozen=True)
class Progress:
    """What the HTTP side is told. A job's first one means that the engine has accepted the request."""

    deltas: dict[int, Delta]  # by the number of the choice
    summary: Summary | None = None  # only in the last
    is_urgent: bool = True  # False in the middle of a reply, where delivery may wait a little


class Job:
    def __init__(self, asked: ApiRequest, client: str | None = None) -> None:
        self.asked = asked
        self.client = client
        self.unfinished: dict[Stream, int] = {}
        # The HTTP side sets these.
        self.is_withdrawn = False
        self.has_enough = False
        # It reads these, since asking the engine would make it wait for a pass.
        self.prompt_ids: list[list[int]] = []  # for each prompt
        self.echoes: list[str] = []  # likewise, if they are wanted
        self.spellings: dict[int, tuple[bytes, bool]] = {}  # of the tokens that have had a log-probability
        self._samples: list[list[Stream]] = []
        self._has_written = False

    def start(self, engine: Engine) -> Progress:
        asked = self.asked
        self._spell = engine.spell
        options = engine.with_defaults(asked.options, fallback=PROTOCOL_SAMPLING)
        options = replace(options, cache_salt=salt_for(self.client, options.cache_salt))
        for prompt in asked.prompts:
            if asked.truncates:
                prompt = truncated(engine, prompt, options)
            start = partial(engine.stream_samples, raw=not isinstance(prompt, dict), samples=asked.samples)
            streams = fitted(engine, prompt, options, start)
            self._samples.append(streams)
            self.unfinished |= {stream: index for index, stream in enumerate(streams, start=len(self.unfinished))}
            self.prompt_ids.append(streams[0].prompt_ids)
            if asked.echoes:
                self.echoes.append(prompt if isinstance(prompt, str) else engine.decode(prompt))
        self._refuse_too_many_logprobs()
        return Progress({})

    def _refuse_too_many_logprobs(self) -> None:
        options = self.asked.options
        if options.top_logprobs is None:
            return
        limit = options.max_tokens or NO_LIMIT
        tokens = len(self.unfinished) * (_LIKELY_TOKENS if limit == NO_LIMIT else limit)
        if self.asked.echoes:
            tokens += sum(len(stream.prompt_ids) for stream in self.unfinished)
        if tokens * (options.top_logprobs + 1) > MAX_LOGPROBS:
            problem = f"The answer could have over {MAX_LOGPROBS:,} log-probabilities."
            raise ApiError(400, f"{problem} Lower n, max_tokens or their number, or split the request.", "logprobs")

    def poll(self) -> Progress | None:
        deltas = {}
        for stream, index in list(self.unfinished.items()):
            if (self.asked.streams or stream.is_done) and (delta := stream.poll()):
                self._note_spellings(stream, delta)
                deltas[index] = _without_reply(delta) if self.asked.only_reads else delta
                if delta.finish_reason:
                    del self.unfinished[stream]
        if self.has_enough:
            self.close()
        if not self.unfinished:
            return Progress(deltas, self._summary())
        if not deltas:
            return None
        is_first = not self._has_written
        self._has_written = True
        return Progress(deltas, is_urgent=is_first)

    def _note_spellings(self, stream: Stream, delta: Delta) -> None:
        if delta.top_logprobs is None:
            return
        likeliest = chain(*delta.top_logprobs, *filter(None, delta.prompt_top_logprobs or ()))
        scored = stream.prompt_ids if delta.prompt_logprobs else []
        for token in {*delta.token_ids, *scored, *(each.id for each in likeliest)}:
            if token not in self.spellings:
                self.spellings[token] = self._spell(token)

    def close(self) -> None:
        while self.unfinished:
            stream, _ = self.unfinished.popitem()
            stream.close()

    def _summary(self) -> Summary:
        replies = [[stream.completion for stream in streams] for streams in self._samples]
        first = replies[0][0]
        return Summary(
            prompt_tokens=sum(map(len, self.prompt_ids)),
            cached_tokens=sum(min(each.cached_tokens for each in samples) for samples in replies),
            written_tokens=0 if self.asked.only_reads else sum(len(each.token_ids) for each in chain(*replies)),
            first=first,
            is_cut_short=first.finish_reason == "length" or self.asked.only_reads,
            stop_string=first.stop_string if first.stop_string in (self.asked.options.stop or ()) else None,
        )


def _without_reply(delta: Delta) -> Delta:
    return replace(delta, text="", reasoning="", answer="", token_ids=[], call_deltas=[], finish_reason="length")


def salt_for(client: str | None, cache_salt: str | None) -> str | None:
    """No `cache_salt` can lead to another key's."""
    return cache_salt if client is None else f"{client}:{cache_salt or ''}"
