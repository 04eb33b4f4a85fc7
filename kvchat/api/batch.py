"""Many prompts through the scheduler: read as there is room for them, and handed out as they finish."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvchat.cache.disk import MIN_TOKENS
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
    prompt_ids: list[int] = field(default_factory=list)
    lasting_tokens: int = 0  # how many of those are worth keeping on disk
    error: UsageError | None = None


class Batch:
    def __init__(self, frontend: Frontend, jobs: Iterator[Job], ready: Callable[[], bool]) -> None:
        self._frontend = frontend
        self._jobs = jobs
        self._ready = ready
        self._has_run_out = False
        self._taken = 0
        self._previous_ids: list[int] = []
        self._ahead: Job | None = None  # read, but not yet taken
        self._open: dict[int, Job] = {}  # by number: those with a result still to be handed out
        self._unfinished: list[Request] = []

    def results(self, in_order: bool) -> Iterator[tuple[int, Completion | UsageError]]:
        try:
            while not self._has_run_out or self._open:
                self._top_up()
                if self._unfinished:
                    self._frontend.advance(self._unfinished)
                yield from self._hand_out(in_order)
        finally:
            self._frontend.abandon(self._unfinished)

    def _top_up(self) -> None:
        """Fills the free seats. Reading a prompt may block, so while others run, one is read only if `ready()`."""
        self._unfinished = [each for each in self._unfinished if not each.is_done and not each.is_abandoned]
        while len(self._unfinished) < self._frontend.strategy.max_batch:
            if self._open and self._submit_next_sample(next(reversed(self._open.values()))):
                continue
            if self._has_run_out or (self._open and not (self._ahead or self._ready())):
                return
            job = self._ahead or next(self._jobs, None)
            self._ahead = None
            if job is None:
                self._has_run_out = True
                return
            self._note_what_is_shared(job)
            self._open[self._taken] = job
            self._taken += 1
            if job.error:  # else a flood of bad prompts would all be read at once
                return

    def _note_what_is_shared(self, job: Job) -> None:
        """The disk keeps only what a prompt shares with a neighbour, or all of the only one."""
        if not self._frontend.cache.disk or len(job.prompt_ids) < MIN_TOKENS:
            return
        neighbours = [self._previous_ids]
        self._previous_ids = job.prompt_ids
        if self._ready():
            self._ahead = next(self._jobs, None)
            if self._ahead or not self._taken:
                neighbours.append((self._ahead or job).prompt_ids)
        job.lasting_tokens = max(common_prefix(job.prompt_ids, ids) for ids in neighbours)

    def _submit_next_sample(self, job: Job) -> bool:
        with self._frontend.lock:
            request = next(job.unsubmitted, None) if job.unsubmitted else None
            if request is None:
                job.unsubmitted = None
                return False
            request.lasting_tokens = job.lasting_tokens
            self._frontend.scheduler.submit(request)
        job.submitted.append(request)
        self._unfinished.append(request)
        return True

    def _hand_out(self, in_order: bool) -> Iterator[tuple[int, Completion | UsageError]]:
        ended = []
        for number, job in self._open.items():
            for result in self._finished(job):
                yield number, result
            if not (job.submitted or job.unsubmitted):
                ended.append(number)
            elif in_order:
                break
        for number in ended:
            del self._open[number]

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
