"""A reply's text as it is written."""

from collections.abc import Callable, Iterator
from typing import Self

from kvchat.core.errors import UsageError
from kvchat.generation.request import Request
from kvchat.system.interrupts import uninterrupted

from .completion import Completion
from .frontend import Frontend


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
        with frontend.lock:
            frontend.scheduler.submit(request)

    def __next__(self) -> str:
        request = self._request
        try:
            while True:
                with self._frontend.lock:
                    text = request.take_new_text()
                    if request.finish_reason and not request.has_unread_text:
                        self.close()
                    if text:
                        return text
                    if self._completion:
                        break
                    if request.error:
                        raise request.error
                    self._frontend.advance([request])
        except BaseException as error:
            if isinstance(error, Exception):
                request.error = error
            self.close()
            raise
        raise StopIteration

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._request.prompt_ids)

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens are cached, and how many it has. Any thread may ask."""
        total = len(self._request.prompt_ids)
        return min(self._request.prefilled_tokens, total), total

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
            self._frontend.abandon([self._request])
