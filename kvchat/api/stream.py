"""A reply's text as it is written."""

from collections.abc import Callable, Iterator
from typing import Self

from kvchat.cache.strategy import Sequence
from kvchat.core.errors import UsageError
from kvchat.generation.generate import Reply
from kvchat.system.interrupts import uninterrupted

from .completion import Completion


class Stream(Iterator[str]):
    """Iterate for the text. Closing it early, or Ctrl-C, ends the reply where it stands."""

    def __init__(
        self, reply: Reply, sequence: Sequence, advance: Callable[[], None], summarise: Callable[[Reply], Completion]
    ) -> None:
        self._reply, self._sequence, self._advance, self._summarise = reply, sequence, advance, summarise
        self._shown = 0
        self._open, self._failed = True, False
        self._on_end: list[Callable[[Completion | None], None]] = []  # given None if the reply failed

    def __next__(self) -> str:
        while True:
            text, self._shown = "".join(self._reply.pieces[self._shown :]), len(self._reply.pieces)
            if self._reply.finish_reason:
                self.close()
            if text:
                return text
            if not self._open:
                raise StopIteration
            try:
                self._advance()
            except BaseException as error:
                self._end(failed=not isinstance(error, KeyboardInterrupt))
                raise

    @property
    def completion(self) -> Completion:
        if self._open:
            raise UsageError("The reply is not finished. Read the stream to its end, or close it.")
        return self._summarise(self._reply)

    def _progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens are cached, and how many it has. Any thread may ask."""
        total = len(self._reply.prompt_ids)
        return min(len(self._sequence), total), total

    def finish(self) -> Completion:
        """Runs to the end of the reply."""
        with self:
            for _ in self:
                pass
        return self.completion

    def close(self) -> None:
        self._end(failed=False)

    def _end(self, failed: bool) -> None:
        if not self._open:
            return
        with uninterrupted():
            self._open, self._failed = False, failed
            if not self._reply.finish_reason:
                self._reply.finish("interrupted")
            for callback in self._on_end:
                callback(None if failed else self.completion)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
