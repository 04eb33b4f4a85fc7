"""The command line: the only place that imports typer, rich or prompt_toolkit."""

import gc
import os
import sys
import threading
import traceback
from typing import NoReturn

import typer

from kvchat import KvchatError, UsageError

from .app import app
from .output import explained, notice, set_up_output
from .ranks import among_ranks


def main() -> NoReturn:
    # Importing torch makes a million objects that never die; scanning them often costs 0.3 s.
    gc.set_threshold(200_000)
    status = run(sys.argv[1:])
    if any(thread.name.startswith("kvchat") for thread in threading.enumerate()):
        os._exit(status)  # an orderly exit beside a thread that is inside torch can crash
    gc.freeze()
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    set_up_output()
    try:
        with among_ranks(arguments):
            return int(app(arguments or ["--help"], prog_name="kvchat", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except typer.TyperException as error:
        notice(f"Error: {error.format_message()} See `kvchat --help`.")
        return error.exit_code
    except Exception as error:
        if os.environ.get("KVCHAT_DEBUG") == "1":
            traceback.print_exc()
        if isinstance(error, KvchatError):
            notice(f"Error: {explained(error)}")
        else:
            summary = " ".join(str(error).split())[:300]
            notice(f"Error: unexpected {type(error).__name__}: {summary}\nSet KVCHAT_DEBUG=1 for the traceback.")
        return 2 if isinstance(error, UsageError) else 1
