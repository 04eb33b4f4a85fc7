"""The process that renders chat templates, shared by all of them."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvchat.core.errors import UsageError

SECONDS = 5


class Renderer:
    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once; an early call hides the worker's start-up."""
        if self._worker is None:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("render_worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it; it ends when its stdin does
            )
        return self._worker

    def stop(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(OSError), worker:
                worker.kill()

    def render(self, source: str, variables: dict[str, Any]) -> dict[str, str]:
        """Has one key: `text`, `rejected` or `broken`."""
        try:
            longest = 4 * len(json.dumps(variables)) + len(source) + 1_000_000
        except (TypeError, ValueError) as error:
            raise UsageError(f"Template variables must be JSON values: {error}.") from error
        request = {"source": source, "variables": variables, "seconds": SECONDS, "longest": longest}
        with self._lock:
            worker, line = self.start(), b""
            assert worker.stdin and worker.stdout
            try:
                with suppress(BrokenPipeError):
                    worker.stdin.write(json.dumps(request).encode() + b"\n")
                    worker.stdin.flush()
                    line = worker.stdout.readline()
            finally:
                if not line:
                    self.stop()
        answer: dict[str, str] = (
            json.loads(line) if line else {"broken": f"it took over {SECONDS} s or ran out of memory"}
        )
        return answer


renderer = Renderer()
