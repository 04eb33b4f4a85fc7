"""One request's replies, on the model's thread."""

from dataclasses import dataclass, replace

from kvchat import Engine, ModelError, Stream, UsageError

from .api_request import NO_LIMIT, PROTOCOL_SAMPLING, ApiRequest
from .choices import ChatChoice, TextChoice
from .errors import ApiError
from .guard import salt_for
from .wire import Json

MAX_LOGPROBS = 1_000_000  # in one answer, where each takes about 300 bytes of memory
_LIKELY_TOKENS = 4096  # of a reply that has no limit


@dataclass(frozen=True)
class Progress:
    """What the HTTP side is told. A job's first one means that the engine has accepted the request."""

    choices: list[Json]
    usage: Json | None = None  # only in the last
    is_urgent: bool = True  # False in the middle of a reply, where delivery may wait a little

    @property
    def is_last(self) -> bool:
        return self.usage is not None


class Job:
    def __init__(self, asked: ApiRequest, client: str | None = None) -> None:
        self.asked = asked
        self.client = client
        self.is_withdrawn = False  # the HTTP side sets it
        self.unfinished: dict[Stream, ChatChoice | TextChoice] = {}
        self._samples: list[list[Stream]] = []  # for each prompt
        self._has_written = False

    def start(self, engine: Engine) -> Progress:
        asked = self.asked
        options = engine.with_defaults(asked.options, fallback=PROTOCOL_SAMPLING)
        options = replace(options, cache_salt=salt_for(self.client, options.cache_salt))
        for prompt in asked.prompts:
            try:
                streams = engine.stream_samples(prompt, options, raw=not asked.is_chat, samples=asked.samples)
            except ModelError as error:  # the model has not run yet, so the template failed on these messages
                raise UsageError(error) from error
            self._samples.append(streams)
            for stream in streams:
                index = len(self.unfinished)
                if asked.is_chat:
                    self.unfinished[stream] = ChatChoice(engine, asked, index)
                else:
                    self.unfinished[stream] = TextChoice(engine, asked, index, prompt, stream.prompt_ids)
        self._refuse_too_many_logprobs()
        openings = [choice.opening() for choice in self.unfinished.values() if asked.streams]
        return Progress(list(filter(None, openings)))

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
        choices = []
        for stream, choice in list(self.unfinished.items()):
            if (self.asked.streams or stream.is_done) and (delta := stream.poll()):
                if written := choice.write(delta):
                    choices.append(written)
                if delta.finish_reason:
                    del self.unfinished[stream]
        if not choices:
            return None
        if not self.unfinished:
            return Progress(choices, self._usage())
        is_first = not self._has_written
        self._has_written = True
        return Progress(choices, is_urgent=is_first)

    def close(self) -> None:
        while self.unfinished:
            stream, _ = self.unfinished.popitem()
            stream.close()

    def _usage(self) -> Json:
        """Samples share their prompt, so it counts once."""
        replies = [[stream.completion for stream in streams] for streams in self._samples]
        prompt_tokens = sum(len(samples[0].prompt_ids) for samples in replies)
        cached_tokens = sum(min(each.cached_tokens for each in samples) for samples in replies)
        written = 0 if self.asked.only_echoes else sum(len(each.token_ids) for samples in replies for each in samples)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": written,
            "total_tokens": prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
