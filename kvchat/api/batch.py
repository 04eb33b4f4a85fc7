"""Many prompts through the scheduler: read as there is room for them, and answered in order."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvchat.core.errors import KvchatError, UsageError
from kvchat.core.naming import naming
from kvchat.generation.request import Request

from .completion import Completion
from .frontend import Frontend


@dataclass
class Job:
    """One prompt's samples, or why it cannot run."""

    unsubmitted: Iterator[Request] | None = None
    submitted: deque[Request] = field(default_factory=deque)
    error: UsageError | None = None


class Batch:
    def __init__(self, frontend: Frontend, jobs: Iterator[Job], ready: Callable[[], bool]) -> None:
        self._frontend = frontend
        self._jobs: Iterator[Job] | None = jobs  # None once they have run out
        self._ready = ready
        self._in_order: deque[Job] = deque()
        self._unfinished: list[Request] = []

    def results(self) -> Iterator[Completion | UsageError]:
        try:
            while self._jobs or self._in_order:
                self._top_up()
                if self._unfinished:
                    self._frontend.advance(self._unfinished)
                yield from self._finished_in_order()
        finally:
            self._frontend.abandon(self._unfinished)

    def _top_up(self) -> None:
        """Fills the free seats. Reading a prompt may block, so while others run, one is read only if `ready()`."""
        self._unfinished = [each for each in self._unfinished if not each.is_done and not each.is_abandoned]
        while len(self._unfinished) < self._frontend.strategy.max_batch:
            if self._in_order and self._submit_next_sample(self._in_order[-1]):
                continue
            if self._jobs is None or (self._in_order and not self._ready()):
                return
            job = next(self._jobs, None)
            if job is None:
                self._jobs = None
                return
            self._in_order.append(job)
            if job.error:  # else a flood of bad prompts would all be read at once
                return

    def _submit_next_sample(self, job: Job) -> bool:
        with self._frontend.lock:
            request = next(job.unsubmitted, None) if job.unsubmitted else None
            if request is None:
                job.unsubmitted = None
                return False
            self._frontend.scheduler.submit(request)
        job.submitted.append(request)
        self._unfinished.append(request)
        return True

    def _finished_in_order(self) -> Iterator[Completion | UsageError]:
        while self._in_order:
            job = self._in_order[0]
            while job.submitted and job.submitted[0].is_done:
                request = job.submitted.popleft()
                if request.error:
                    self._fail(job, request.error)
                else:
                    yield self._frontend.summarise(request)
            if job.submitted or job.unsubmitted:
                return
            self._in_order.popleft()
            if job.error:
                yield job.error

    def _fail(self, job: Job, error: Exception) -> None:
        """The error takes the place of the prompt's remaining samples."""
        if not isinstance(error, KvchatError):
            raise error
        self._frontend.abandon(list(job.submitted))
        job.submitted.clear()
        job.unsubmitted = None
        job.error = as_result(error)


def as_result(error: KvchatError) -> UsageError:
    """Wraps any other error, because callers of complete_many() test its results for UsageError alone."""
    if isinstance(error, UsageError):
        return error
    result = UsageError(naming("{}", error))
    result.__cause__ = error
    return result
