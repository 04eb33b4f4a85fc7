"""Runs kvchat on a real pseudo-terminal, and reads the screen through a terminal emulator."""

import codecs
import json
import multiprocessing.forkserver
import os
import re
import select
import signal
import sys
import termios
import time

import pyte

CTRL_C, CTRL_D, UP, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b\r"

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.fork_server", "tests.terminal"])


def stop_fork_server():
    """It would notice the end of this process by itself, but only once all its children have gone."""
    multiprocessing.forkserver._forkserver._stop()


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def _run(device, arguments, environment, stdout, launcher, prepare):
    os.login_tty(os.open(device, os.O_RDWR))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
    if stdout:
        os.dup2(os.open(stdout, os.O_WRONLY | os.O_CREAT), 1)
    if launcher:
        os.execve(launcher[0], [*launcher, *arguments], environment)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(number, mode, encoding="utf-8", closefd=False) for number, mode in enumerate("rww")
    )
    sys.argv[1:] = arguments
    from kvchat.backends import threads
    from kvchat.cli import main

    threads._IMPORTED_BY = os.getpid()  # the fork server has started no threads
    if prepare:
        prepare()
    main()


class _Screen(pyte.Screen):
    """Keeps the rows that scroll off."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrolled = []

    def row(self, number):
        return "".join(self.buffer[number][column].data for column in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrolled.append(self.row(0))
        super().index()


class Terminal:
    """With a `launcher`, such as [python, -m, kvchat], the process starts from nothing. Else it calls `prepare`."""

    patience_s = 90

    def __init__(self, *arguments, rows=24, columns=100, environment=(), stdout=None, launcher=None, prepare=None):
        self.master, self._slave = os.openpty()
        termios.tcsetwinsize(self.master, (rows, columns))
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")}
        variables = inherited | {"TERM": "xterm-256color"} | dict(environment)
        self.process = _processes.Process(
            target=_run, args=(os.ttyname(self._slave), list(map(str, arguments)), variables, stdout, launcher, prepare)
        )
        self.process.start()
        self.screen, self.raw = _Screen(columns, rows), ""
        self._stream, self._decoder = pyte.Stream(self.screen), codecs.getincrementaldecoder("utf-8")("replace")

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self, seconds=0.05):
        """Whether anything came."""
        if not select.select([self.master], [], [], seconds)[0]:
            return False
        self.raw += (text := self._decoder.decode(os.read(self.master, 1 << 16)))
        self._stream.feed(text)
        return True

    @property
    def lines(self):
        return self.screen.scrolled + [self.screen.row(number) for number in range(self.screen.lines)]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    @property
    def current_line(self):
        return self.screen.row(self.screen.cursor.y)

    @property
    def objects(self):
        """What --json has printed."""
        return [json.loads(found) for found in re.findall(r'(\{"(?:text|line|sample)":.*\})\r\n', self.raw)]

    def wait_until(self, condition):
        deadline = time.monotonic() + self.patience_s
        while not condition():
            alive = self.process.is_alive()
            if not self.read() and not condition():
                assert alive and time.monotonic() < deadline, self.text[-3000:]
            assert time.monotonic() < deadline + 1, self.text[-3000:]

    def wait_for(self, text, count=1):
        self.wait_until(lambda: self.text.count(text) >= count)

    def wait_for_prompt(self, after_row=-1):
        def shown():
            empty = self.current_line == ">" or self.current_line.startswith("> the model is loading")
            return empty and self._cursor_row > after_row

        self.wait_until(shown)

    @property
    def _cursor_row(self):
        return len(self.screen.scrolled) + self.screen.cursor.y

    def enter(self, keys):
        """Types at an empty prompt, presses Enter, and returns what is shown until the next prompt."""
        self.wait_for_prompt()
        start = self._cursor_row
        self.type(keys + "\r")
        self.wait_for_prompt(after_row=start)
        return "\n".join(self.lines[start + 1 : self._cursor_row])

    def status(self):
        self.wait_until(lambda: not self.process.is_alive())
        while self.read(0):
            pass
        return self.process.exitcode

    def leave(self):
        self.wait_for_prompt()
        self.type(CTRL_D)
        return self.status()

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._slave)[3] & termios.ECHO)

    @echoes.setter
    def echoes(self, on):
        mode = termios.tcgetattr(self._slave)
        mode[3] = mode[3] & ~termios.ECHO | termios.ECHO * on
        termios.tcsetattr(self._slave, termios.TCSANOW, mode)

    def resize(self, rows, columns):
        """Only the program is told, so that the rows that it writes can be read as they are."""
        termios.tcsetwinsize(self.master, (rows, columns))

    def hang_up(self):
        os.close(self.master)
        self.master = os.open(os.devnull, os.O_RDONLY)

    def close(self):
        self.process.kill()
        self.process.join()
        os.close(self.master)
        os.close(self._slave)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
