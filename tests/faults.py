"""Makes one thing go wrong at a chosen file operation of a kvchat process."""

import errno
import itertools
import os
import resource
import signal
import sys
from pathlib import Path

STRUCK = "the fault struck"


def strike_at(fault, number, folder):
    """Counts whatever creates, renames or deletes inside the folder."""
    operations, struck = itertools.count(), []

    def hook(event, arguments):
        creates = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
        if not (creates or event in ("os.rename", "os.link", "os.remove")) or not str(arguments[0]).startswith(folder):
            return
        changes_nothing = event == "os.mkdir" and Path(arguments[0]).is_dir()
        if not changes_nothing and "lock" not in str(arguments[0])[len(folder) :] and next(operations) == number:
            struck.append(True)
            os.write(2, f"\r\n{STRUCK}\r\n".encode())
            if fault == "kill -9":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "hang-up":  # from the terminal, and from the shell
                signal.raise_signal(signal.SIGHUP)
                signal.raise_signal(signal.SIGHUP)
            else:
                fill_the_disk()
        if struck and fault == "full disk" and creates and not os.path.lexists(arguments[0]):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)


def fill_the_disk():
    """As `ulimit -f 0` does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
