"""The one thread that uses the engine. It never waits for a client: what it writes is queued for the event loop."""

import asyncio
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

from kvchat import Engine, Options
from kvchat.internals import prompter_of, require_enforceable

from .job import Job, Progress
from .turns import Turns

Mailbox: TypeAlias = "asyncio.Queue[Progress | Exception]"
Result = TypeVar("Result")

DELIVERY_S = 0.05  # waking the event loop and the client for each token would take their cores from the model
_IDLE_WAIT_S = 0.5  # waits are short, because a signal that lands on another thread does not end one


class Worker:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.is_ready = False  # set by whoever has loaded the model
        self.try_grammars: Callable[[Options], object] = require_enforceable  # any thread may call it
        self._inbox: queue.SimpleQueue[Callable[[Engine], None]] = queue.SimpleQueue()
        self._jobs: dict[Job, Mailbox] = {}
        self._outbox: list[tuple[Mailbox, Progress | Exception]] = []
        self._delivery_due = 0.0

    # Called on the event loop.

    def submit(self, job: Job, mailbox: Mailbox) -> None:
        self._inbox.put(partial(self._start, job, mailbox))

    async def ask(self, question: Callable[[Engine], Result]) -> Result:
        """It is answered between two rounds."""
        future: Future[Result] = Future()

        def answer(engine: Engine) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(question(engine))
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(answer)
        return await asyncio.wrap_future(future)

    # On the model's thread.

    def run(self, engine: Engine) -> None:
        """Until a signal interrupts it. An error in a strategy's bookkeeping ends it too: the cache is then unsafe."""
        if template := prompter_of(engine).template:
            self.try_grammars = partial(require_enforceable, notation=template.call_form.notation)
        turns = Turns(engine.strategy.max_batch)
        while True:
            self._read_inbox(engine)
            for job in list(self._jobs):
                self._report(job, job.poll)
            self._deliver()
            if self._jobs:
                engine.advance(turns.next_round(self._jobs))

    def _read_inbox(self, engine: Engine) -> None:
        """Only what is there now, so that a flood of requests cannot stop those under way."""
        if not self._jobs:
            with suppress(queue.Empty):
                self._inbox.get(timeout=_IDLE_WAIT_S)(engine)
        for _ in range(self._inbox.qsize()):
            self._inbox.get()(engine)

    def _start(self, job: Job, mailbox: Mailbox, engine: Engine) -> None:
        self._jobs[job] = mailbox
        self._report(job, partial(job.start, engine))

    def _report(self, job: Job, work: Callable[[], Progress | None]) -> None:
        """A job that fails, fails alone."""
        try:
            news: Progress | Exception | None = None if job.is_withdrawn else work()
        except Exception as error:
            news = error
        if news:
            self._outbox.append((self._jobs[job], news))
            if isinstance(news, Exception) or news.is_urgent:
                self._delivery_due = 0
        if job.is_withdrawn or isinstance(news, Exception) or not job.unfinished:
            job.close()
            del self._jobs[job]

    def _deliver(self) -> None:
        if self._outbox and (not self._jobs or time.monotonic() >= self._delivery_due):
            self._delivery_due = time.monotonic() + DELIVERY_S
            self._loop.call_soon_threadsafe(_put_all, self._outbox)
            self._outbox = []


def _put_all(outbox: list[tuple[Mailbox, Progress | Exception]]) -> None:
    for mailbox, news in outbox:
        mailbox.put_nowait(news)
