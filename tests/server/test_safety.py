"""A server that is left running: strangers, bad requests, clients that leave or stall, and its end."""

import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvchat import KvchatError, Options
from kvchat.server.errors import ApiError
from kvchat.server.guard import Access
from tests.server.conftest import CHAT, HI, MESSAGES, RESPONSES, TEXT
from tests.support import exhaustive
from tests.tool_use import TOOLS

SHORT = {"messages": HI, "max_tokens": 2}
ENDLESS = {"messages": HI, "max_tokens": 100_000}
SOUND = {
    CHAT: SHORT,
    TEXT: {"prompt": "hi", "max_tokens": 2},
    RESPONSES: {"input": HI, "max_output_tokens": 2},
    MESSAGES: SHORT,
    f"{MESSAGES}/count_tokens": SHORT,
    "/tokenize": {"content": "hi"},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost:3000", "Host": "[::1]:8000"}, 200),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost.example.com"}, 403),
        ({"Host": "example.com"}, 403),
        ({"Host": "example.com@localhost"}, 403),
        ({"Host": "192.0.2.1:8000"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_foreign_origins_and_hosts_are_refused(server, headers, status):
    assert {server.ask(*each, headers)[0] for each in (*SOUND.items(), ("/cache", None))} == {status}


def test_on_a_network_addresses_and_allowed_names_pass():
    access = Access(is_local=False, hosts=frozenset({"box"}), origins=frozenset({"https://app.example"}), keys=())
    access.check_source({"headers": [(b"host", b"192.0.2.1:80"), (b"origin", b"https://app.example")]})
    access.check_source({"headers": [(b"host", b"BOX:80")]})
    with pytest.raises(ApiError, match="--allow-host"):
        access.check_source({"headers": [(b"host", b"example.com")]})


def test_keys_may_be_a_variable_s_lines_and_their_absence_on_a_network_is_warned_of(cli, monkeypatch):
    def serving(listener, model, access, max_queue):
        raise KvchatError(f"The keys are {access.keys}.")

    monkeypatch.setattr("kvchat.server.run.serving", serving)
    assert "anyone" not in cli("serve", "--port", 0).err
    monkeypatch.setattr("kvchat.server.run.is_local", lambda listener: False)
    assert "anyone" in cli("serve", "--port", 0).err
    monkeypatch.setenv("KVCHAT_API_KEY", "open sesame\nbob\n")
    assert cli("serve", "--port", 0).err == "Error: The keys are (b'open sesame', b'bob').\n"


def test_keys_guard_all_but_health_and_share_neither_tokens_nor_a_queue(serve, endless):
    keys = ["--api-key", "sésame", "--api-key", "bob"]
    server = serve(endless, *keys, "--max-batch", 4, "--max-queue", 1, "-c", 100_000, "-t", 1)
    ann, bob = ({"Authorization": f"Bearer {key}".encode()} for key in ("sésame", "bob"))
    assert server.ask("/health")[0] == 200
    for given_key in ("", "Bearer", "Bearer sésam", "Basic sésame"):
        assert server.ask("/v1/models", headers={"Authorization": given_key.encode()})[0] == 401
    for path, body in SOUND.items():
        (status, answer), (accepted, _) = (server.ask(path, body, {"x-api-key": key}) for key in ("bo", "bob"))
        assert (status, accepted, answer["error"]["type"]) == (401, 200, "authentication_error")
        assert ("type" in answer) == path.startswith(MESSAGES)

    def cached(headers, salt):
        usage = server.ask(TEXT, {"prompt": [5] * 40, "max_tokens": 1, "cache_salt": salt}, headers)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    clients = [(ann, None), (bob, None), (bob, "0:"), (ann, "0:")]
    assert [cached(*client) for client in clients * 2] == [0] * 4 + [39] * 4
    state = server.ask("/cache", headers=ann)[1]
    assert 0 < state["usage"]["kept"] <= state["max_kept"]
    with server.client.with_options(api_key="bob").chat.completions.create(model="", **ENDLESS, stream=True) as stream:
        next(stream), next(stream)
        assert {tuple(server.ask(*each, key)[0] for key in (bob, ann)) for each in SOUND.items()} == {(429, 200)}
        inputs = [str(server.ask("/cache", headers=headers)[1]["drawing"]) for headers in (bob, ann)]
        assert ["table" in drawing for drawing in inputs] == [True, False]


def test_a_port_in_use_is_reported_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", "-m", "./no-model", "--port", taken.getsockname()[1]).assert_refused(1, "in use", "--port")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b" " * (5 << 20), 413),
        (CHAT, (b" " * (1 << 20),) * 5, 413),  # in chunks, without a length
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b'{"metadata": ' + b"[" * 70 + b"]" * 70 + b"}", 400),
        (CHAT, b"\xff", 400),
        (CHAT, b"", 400),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400),
        (TEXT, b'{"prompt": [[1], [320]]}', 400),
        (CHAT, None, 405),
        (RESPONSES, b"[]", 400),
        (MESSAGES, b" " * (5 << 20), 413),
        ("/tokenize", b'{"content": "\\ud800"}', 400),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=lambda each: each if isinstance(each, int) else "",
)
def test_bad_bodies_get_errors_in_the_protocol_s_form(server, path, body, status):
    actual, answer = server.ask(path, body)
    assert actual == status and answer["error"]["type"] == "invalid_request_error"
    server.wait_for_counts(0, 0)


NAMES = "messages prompt n stop seed logprobs top_logprobs echo tools tool_choice response_format temperature top_k "
NAMES += "role content type function name tool_calls arguments json_schema schema regex choice stream_options min_p "
NAMES += "input instructions previous_response_id text format reasoning id call_id output system thinking tokens"
KEYS = st.sampled_from(NAMES.split())
LEAVES = st.sampled_from(
    [None, True, -1, 0, 2, 10**400, 0.5, "", "user", "function", "json_schema", "\ud800", HI, TOOLS]
)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@settings(max_examples=250)
@given(st.sampled_from(list(SOUND)), st.dictionaries(KEYS, VALUES, max_size=2))
def test_no_json_gets_a_500(server, path, changes):
    assert server.ask(path, SOUND[path] | changes)[0] in ((200, 400) if changes else (200,))


def test_many_clients_get_their_solo_replies_while_others_leave(server, engine):
    def request(number):
        chance = random.Random(number)
        messages = [{"role": "user", "content": "the weather " * chance.randrange(1, 60)}]
        options = {"seed": number, "max_tokens": chance.randrange(1, 30), "temperature": 0.6, "min_p": 0.05}
        options |= {"regex": "[a-f]+"} if number % 5 else {}
        if number % 3:
            return messages, options, server.ask(CHAT, {"messages": messages} | options)[1]
        with server.begin({"messages": messages, "stream": bool(number % 2), "n": 3, "ignore_eos": True}):
            time.sleep(chance.random() / 50)
        return None

    with ThreadPoolExecutor(16) as clients:
        answered = list(filter(None, clients.map(request, range(120))))
    for messages, options, answer in answered:
        assert answer["choices"][0]["message"]["content"] == engine.complete(messages, Options(**options)).text
    assert server.wait_for_counts(0, 0)["usage"]["used"] == 0


def test_the_queue_is_bounded_and_clients_that_leave_free_it(serve, endless):
    server = serve(endless, "--max-batch", 1, "--max-queue", 2, "-c", 100_000, "-t", 1)
    with server.begin(ENDLESS, MESSAGES) as whole, server.begin({"input": "hi", "stream": True}, RESPONSES):
        assert "table 0" in server.wait_for_counts(1, 1)["drawing"][1]
        whole.sendall(b"\r\n")  # as old clients do after a body
        status, answer = server.ask(CHAT, SHORT)
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
    server.wait_for_counts(0, 0)
    assert server.ask(CHAT, SHORT)[0] == 200


def test_clients_that_stop_reading_or_never_ask_stall_no_other_and_are_dropped(serve, parrot):
    impatient = "import kvchat.server.connections as connections; connections.STALL_S = 2"
    server = serve(parrot("a" * 20_000, endless=True), "--max-batch", 2, "-c", 100_000, "-t", 1, setup=impatient)
    with socket.create_connection(("127.0.0.1", server.port), 60) as silent, server.begin(ENDLESS | {"stream": True}):
        server.wait_for_counts(1, 0)
        assert server.ask(CHAT, SHORT | {"max_tokens": 600})[1]["usage"]["completion_tokens"] == 600
        server.wait_for_counts(0, 0)
        assert silent.recv(1) == b""


def test_large_requests_fill_neither_the_queue_nor_the_seats(serve, endless):
    server = serve(endless, "--max-batch", 2, "-c", 100_000, "-t", 1)
    with server.begin(ENDLESS | {"n": 128}):
        server.wait_for_counts(2, 126)
        assert [server.ask(CHAT, SHORT | {"n": n})[0] for n in (128, 1, 64)] == [429, 200, 200]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), exhaustive(signal.SIGINT, 130)])
def test_a_signal_ends_it_and_tells_the_clients(serve, endless, number, status):
    server = serve(endless, "-c", 100_000, "--max-batch", 3, "-t", 1)
    with ExitStack() as stack:
        half_sent = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        half_sent.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        waiting = stack.enter_context(server.begin(ENDLESS))
        stream = server.client.chat.completions.create(model="", **ENDLESS, stream=True, extra_body={"regex": "[a ]+"})
        response = server.client.responses.create(model="", input="hi", max_output_tokens=100_000, stream=True)
        server.wait_for_counts(3, 0)
        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert "shutting down" in list(response)[-1].response.error.message
        for connection in (half_sent, waiting):
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
            assert b"503" in head and "shutting down" in json.loads(body)["error"]["message"]
        assert server.process.wait(20) == status
    psutil.wait_procs(children, 5, lambda child: None)
    assert len(children) == 2 and not [child for child in children if child.is_running() and child.status() != "zombie"]
    assert server.process.stderr.read() == ""


def test_the_cache_on_disk_outlives_the_server_and_belongs_to_its_key(serve, tiny):
    def cached(server, key):
        body = {"prompt": [5] * 600, "max_tokens": 1}
        usage = server.ask(TEXT, body, {"Authorization": f"Bearer {key}"})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    first = serve(tiny, "--disk-cache", "--api-key", "ann", "-t", 1)
    assert cached(first, "ann") == 0
    first.process.terminate()
    first.process.wait()
    second = serve(tiny, "--disk-cache", "--api-key", "bob", "--api-key", "ann", "-t", 1)
    assert (cached(second, "bob"), cached(second, "ann")) == (0, 576)
