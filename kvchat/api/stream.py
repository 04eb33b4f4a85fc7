"""A reply's text as it is written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from kvchat.core.errors import UsageError
from kvchat.generation.request import Request
from kvchat.system.interrupts import uninterrupted

from .completion import Completion, Delta
from .frontend import Frontend
from .reading import Reader


class Stream(Iterator[str]):
    """Iterate for the text. Closing it early, or Ctrl-C, ends the reply where its reader stands.

    Open streams share their steps: reading one advances all.
    """

    def __init__(
        self, frontend: Frontend, request: Request, on_end: Callable[[Completion], None] | None = None
    ) -> None:
        self._frontend = frontend
        self._request = request
        self._on_end = on_end  # not called if the reply fails
        self._completion: Completion | None = None
        self._reader = Reader(request, frontend.prompter.tokenizer)
        with frontend.lock:
            frontend.scheduler.submit(request)

    def __next__(self) -> str:
        request = self._request
        with self._closed_on_error():
            while True:
                with self._frontend.lock:
                    text = request.take_new_text()
                    if request.finish_reason and not request.has_unread_text:
                        self.close()
                    if text:
                        self._reader.skip(text)
                        return text
                    if self._completion:
                        break
                    if request.error:
                        raise request.error
                    self._frontend.advance([request])
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """The other way to read a stream: with reasoning, answer and calls apart, and with the tokens."""
        while not self._completion:
            if delta := self.poll():
                yield delta
            else:
                with self._closed_on_error():
                    self._frontend.advance([self._request])

    def poll(self) -> Delta | None:
        """The next delta, if there is one without running the model. Engine.advance() does that."""
        request = self._request
        if self._completion or not (self._reader.is_behind or request.error):
            return None
        with self._closed_on_error(), self._frontend.lock:
            if request.error:
                raise request.error
            delta = self._reader.read(request.take_all_text())
            if delta.finish_reason:
                self.close()
            return delta

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                self._request.error = error
            self.close()
            raise

    @property
    def opening(self) -> str:
        """The reply's beginning that is in the prompt: a tag that opens the reasoning, or the text to be continued."""
        return self._request.layout.before

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._request.prompt_ids)

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens are cached, and how many it has. Any thread may ask."""
        total = len(self._request.prompt_ids)
        return min(self._request.prefilled_tokens, total), total

    @property
    def is_done(self) -> bool:
        """Whether the model has written all of the reply, or it has failed."""
        return self._request.is_done

    @property
    def error(self) -> Exception | None:
        """Why the reply failed, if it did."""
        return self._request.error

    @property
    def completion(self) -> Completion:
        if self._completion is None:
            raise UsageError("The reply is not finished. Read the stream to its end, or close it.")
        return self._completion

    def finish(self) -> Completion:
        """Runs to the end of the reply."""
        with self:
            for _ in self:
                pass
        return self.completion

    def close(self) -> None:
        with self._frontend.lock, uninterrupted():
            if self._completion:
                return
            self._frontend.scheduler.cancel(self._request)
            self._completion = self._frontend.summarise(self._request)
            if self._on_end and not self.error:
                self._on_end(self._completion)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        # This only saves work: an unread request gives up its seat in any case.
        if hasattr(self, "_completion") and self._completion is None:  # Ctrl-C may have cut __init__ short
            with suppress(ReferenceError):  # the engine is being collected too
                self._frontend.abandon([self._request])
