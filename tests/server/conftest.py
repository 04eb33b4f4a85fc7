import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import openai
import pytest

from tests.support import write_parrot

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HI = [{"role": "user", "content": "hi"}]


class Server:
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
        self.port = int(found[1])
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="none", max_retries=0)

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

    def close(self):
        self.client.close()
        self.process.terminate()
        try:
            self.said += self.process.communicate(timeout=30)[1]
        finally:
            self.process.kill()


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
    assert each.said.count("\n") == 1  # no prompt was logged, and no error
