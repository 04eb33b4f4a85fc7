import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from unittest.mock import Mock

import openai
import pytest

from kvchat.server import notices
from kvchat.server.guard import Access
from kvchat.server.job import Job
from kvchat.server.protocols import EXCHANGES
from kvchat.server.run import listen, serving
from kvchat.server.store import Store
from tests.support import write_parrot

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HI = [{"role": "user", "content": "hi"}]


class Clients:
    def __init__(self, port):
        self.port = port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key="none", max_retries=0)

    def ask(self, path, body=None, headers=(), method=None):
        """Returns the status and the JSON."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def begin(self, body, path=CHAT):
        """Sends a request and reads nothing."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data)
        return connection

    def wait_for_counts(self, running, waiting):
        deadline = time.monotonic() + 60
        while ((state := self.ask("/cache")[1])["running"], state["waiting"]) != (running, waiting):
            assert time.monotonic() < deadline, state
            time.sleep(0.02)
        return state

    def events(self, path, body):
        """Each one's JSON, and "ping" for a comment."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body | {"stream": True}))
            for line in connection.getresponse():
                if line.startswith((b"data: {", b":")):
                    yield json.loads(line[6:]) if line.startswith(b"data") else "ping"


class Server(Clients):
    """`kvchat serve` in a process of its own, on a free port."""

    def __init__(self, home, model, *flags, setup=""):
        program = f"{setup}\nfrom kvchat.cli import main\nmain()"
        command = [sys.executable, "-c", program, "serve", "-m", model, "--port", 0, *flags]
        environment = os.environ | {"KVCHAT_HOME": str(home)}
        self.process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment)
        self.said = ""
        while not (found := re.search(r"Serving .* at http://.*:(\d+)/v1", self.said)):
            line = self.process.stderr.readline()
            assert line, self.said
            self.said += line
        super().__init__(int(found[1]))

    def close(self):
        self.client.close()
        self.process.terminate()
        try:
            self.said += self.process.communicate(timeout=30)[1]
        finally:
            self.process.kill()


@contextmanager
def in_this_process(engine, keys=()):
    """So that a test can script the model, and hold it up."""
    access = Access(is_local=True, hosts=frozenset(), origins=frozenset(), keys=keys)
    with listen("127.0.0.1", 0) as listener, serving(listener, "tiny", access, 256) as worker:

        def run():
            with suppress(KeyboardInterrupt):
                worker.run(engine)

        worker.is_ready = True
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield Clients(listener.getsockname()[1])
        finally:
            worker._inbox.put(Mock(side_effect=KeyboardInterrupt))
            thread.join()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"serve", "server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="package")
def endless(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("endless"), ["a "], endless=True)


@pytest.fixture
def serve(home):
    with ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(closing(Server(home, *arguments, **more)))


@pytest.fixture(scope="package")
def server(tiny, tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("home"), tiny, "--kv-dtype", "f32", "--max-batch", 4, "-t", 1)) as each:
        yield each
    assert "Unexpected" not in each.said and "weather" not in each.said  # no error was logged, and no prompt


def job_for(path, body, client=None):
    return Job(EXCHANGES[path](body, "tiny", Store()).asked, client)


@pytest.fixture(autouse=True)
def nothing_told():
    notices._told.clear()
