"""Many prompts through the scheduler: read as there is room for them, and handed out as they finish."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvchat.cache.sequence import common_prefix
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
    def __init__(self, frontend: Frontend, jobs: Iterator[Job], ready: Callable[[], bool], is_alone: bool) -> None:
        """`is_alone` says that there is just one prompt."""
        self._frontend = frontend
        self._jobs: Iterator[tuple[int, Job]] | None = enumerate(jobs)  # None once they have run out
        self._ready = ready
        self._is_alone = is_alone
        self._open: dict[int, Job] = {}  # by number: those with a result still to be handed out
        self._unfinished: list[Request] = []
        self._latest: Request | None = None

    def results(self, in_order: bool) -> Iterator[tuple[int, Completion | UsageError]]:
        try:
            while self._jobs or self._open:
                self._top_up()
                if self._unfinished:
                    self._frontend.advance(self._unfinished)
                for number, job in list(self._open.items()):
                    for result in self._finished(job):
                        yield number, result
                    if not (job.submitted or job.unsubmitted):
                        del self._open[number]
                    elif in_order:
                        break
        finally:
            self._frontend.abandon(self._unfinished)

    def _top_up(self) -> None:
        """Fills the free seats. Reading a prompt may block, so while others run, one is read only if `ready()`."""
        self._unfinished = [each for each in self._unfinished if not each.is_done and not each.is_abandoned]
        while len(self._unfinished) < self._frontend.strategy.max_batch:
            if self._open and self._submit_next_sample(next(reversed(self._open.values()))):
                continue
            if self._jobs is None or (self._open and not self._ready()):
                return
            number, job = next(self._jobs, (0, None))
            if job is None:
                self._jobs = None
                return
            self._open[number] = job
            if job.error:  # else a flood of bad prompts would all be read at once
                return

    def _submit_next_sample(self, job: Job) -> bool:
        with self._frontend.lock:
            request = next(job.unsubmitted, None) if job.unsubmitted else None
            if request is None:
                job.unsubmitted = None
                return False
            self._note_what_is_shared(request)
            self._frontend.scheduler.submit(request)
        job.submitted.append(request)
        self._unfinished.append(request)
        return True

    def _note_what_is_shared(self, request: Request) -> None:
        """The disk keeps only what a prompt shares with its neighbour. The rest is unlikely to come again."""
        if self._is_alone:
            request.lasting_tokens = len(request.prompt_ids)
        elif self._latest is None:
            self._latest = request
        elif self._latest.prompt_ids is not request.prompt_ids:  # else it is a later sample, which computes nothing
            request.lasting_tokens = common_prefix(self._latest.prompt_ids, request.prompt_ids)
            self._latest.lasting_tokens = max(self._latest.lasting_tokens, request.lasting_tokens)
            self._latest = request

    def _finished(self, job: Job) -> Iterator[Completion | UsageError]:
        while job.submitted and job.submitted[0].is_done:
            request = job.submitted.popleft()
            if request.error:
                self._fail(job, request.error)
            else:
                yield self._frontend.summarise(request)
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
