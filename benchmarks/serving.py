"""`kvchat serve` under load, beside llama.cpp's server if LLAMA_SERVER names its program.

python -m benchmarks.serving [clients|protocols|overhead|prefix|newcomer|soak ...]
"""

import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import psutil

import kvchat
from kvchat.system.machine import usable_cores

from .conversion import gguf_file
from .running import KVCHAT, PASSAGE, choose, header, processor, ratio, row, smol
from .schemas import SCHEMAS

Json = dict[str, Any]
SERVE = [*KVCHAT, "serve", "--draft", "none"]
GRANITE = "ibm-granite/granite-4.0-350m"  # it has tools and fill-in-the-middle
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ROUTES = (
    CHAT,
    RESPONSES,
    MESSAGES,
    "/v1/completions",
    "/infill",
    f"{MESSAGES}/count_tokens",
    "/tokenize",
    "/detokenize",
)
_story_numbers = count()


@dataclass
class Server:
    port: int
    process: psutil.Process

    @contextmanager
    def request(self, path: str, body: Json | bytes | None = None) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, {"content-type": "application/json"})
            yield connection

    def ask(self, path: str, body: Json | bytes | None = None) -> tuple[int, Json]:
        with self.request(path, body) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def stream(self, body: Json, path: str = CHAT) -> int:
        """Reads each event as a client would. Returns how many tokens the reply had."""
        usage = {"stream_options": {"include_usage": True}} if path == CHAT else {}
        with self.request(path, _in_terms_of(path, body) | {"stream": True} | usage) as connection:
            lines = connection.getresponse()
            events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        last = next(filter(None, (event.get("response", event).get("usage") for event in reversed(events))))
        return int(last.get("completion_tokens") or last["output_tokens"])


def _in_terms_of(path: str, chat: Json) -> Json:
    """A chat completion's body, for another route."""
    body = dict(chat)
    schema = body.pop("response_format", {}).get("json_schema")
    form = {"format": {"type": "json_schema", **schema}} if schema else {}
    if path.startswith(MESSAGES):
        return body | {"output_config": form}
    messages = body.pop("messages")
    text = messages[-1]["content"]
    bodies: dict[str, Json] = {
        CHAT: chat,
        RESPONSES: body | {"input": messages, "text": form},
        "/v1/completions": body | {"prompt": text},
        "/infill": body | {"input_prefix": text, "input_suffix": "."},
        "/tokenize": {"content": text},
        "/detokenize": {"tokens": list(text.encode())},
    }
    return bodies[path]


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        server = Server(port, psutil.Process(process.pid))
        try:
            while not _is_healthy(server):
                if process.poll() is not None:
                    sys.exit(f"{command} failed.")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with suppress(OSError):
        return server.ask("/health")[0] == 200
    return False


def _story(tokens: int) -> Json:
    """Each prompt is new, so that only the template's opening is found cached."""
    messages = [{"role": "user", "content": f"{next(_story_numbers)}. Write a long story about a fox in the city."}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def _total_rate(server: Server, clients: int, tokens: int = 128, path: str = CHAT) -> float:
    """From the first request to the last token, prefill included."""
    begun = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        total = sum(pool.map(partial(server.stream, path=path), [_story(tokens) for _ in range(clients)]))
    return total / (time.perf_counter() - begun)


def clients() -> None:
    with ExitStack() as stack:
        servers = {"kvchat": stack.enter_context(started(*SERVE, "-m", smol("360M"), "-q", "q8"))}
        if program := os.environ.get("LLAMA_SERVER"):
            file = gguf_file(smol("360M"), "Q8_0", with_tokenizer=True)
            for attention in ("on", "off"):
                flags = ["-m", file, "-t", usable_cores(), "-np", 8, "-c", 8192, "--flash-attn", attention]
                flags += ["--load-mode", "none"]  # from memory, as kvchat's server runs
                servers[f"llama.cpp, flash attention {attention}"] = stack.enter_context(started(program, *flags))
        rates: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
        for _ in range(6):
            for name, server in servers.items():
                rates[name].append((_total_rate(server, 1), _total_rate(server, 8)))
    for name, (_, *rounds) in rates.items():  # the first warms up
        one, eight = map(statistics.median, zip(*rounds))
        gain = statistics.median(eight / one for one, eight in rounds)
        row(f"8 clients against 1, {name}", f"**{gain:.2f}x** ({eight:.1f} against {one:.1f} tok/s)")


def protocols() -> None:
    with started(*SERVE, "-m", smol("360M"), "-q", "q8") as server:
        for path in (RESPONSES, MESSAGES):
            rate, chat_rate = (partial(_total_rate, server, 8, path=each) for each in (path, CHAT))
            ratio(f"8 clients on `{path}` against chat completions", rate, chat_rate, pairs=11)


def _library_rate(engine: kvchat.Engine, tokens: int) -> float:
    story = _story(tokens)
    begun = time.perf_counter()
    reply = engine.complete(story.pop("messages"), kvchat.Options(**story))
    return len(reply.token_ids) / (time.perf_counter() - begun)


def overhead() -> None:
    for size, quantize in (("360M", "q8"), ("135M", "q4")):
        engine = kvchat.load(smol(size), quantize=quantize, draft="none")
        with started(*SERVE, "-m", smol(size), "-q", quantize) as server:
            what = f"One stream against the Python API, {size} at `-q {quantize}`"
            ratio(what, partial(_total_rate, server, 1, 64), partial(_library_rate, engine, 64), pairs=41)


def prefix() -> None:
    with started(*SERVE, "-m", smol("360M"), "-q", "q8") as server:
        for question in ("When was the lighthouse built?", "Who was its first keeper?"):
            messages = [{"role": "system", "content": PASSAGE * 7}, {"role": "user", "content": question}]
            begun = time.perf_counter()
            usage = server.ask(CHAT, {"messages": messages, "max_tokens": 1})[1]["usage"]
            computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            seconds = time.perf_counter() - begun
            row(f"{question!r} after the system prompt", f"{computed:,} of {usage['prompt_tokens']:,}, {seconds:.2f} s")


def newcomer() -> None:
    with started(*SERVE, "-m", smol("135M")) as server:

        def seconds() -> float:
            begun = time.perf_counter()
            server.ask(CHAT, _story(1))
            return time.perf_counter() - begun

        alone = statistics.median(seconds() for _ in range(9))
        with server.request(CHAT, _story(900) | {"n": 16}):
            time.sleep(3)
            beside = statistics.median(seconds() for _ in range(9))
        row("One token while another client holds all 16 seats", f"{beside:.2f} s, against {alone:.2f} s alone")


def _sound_request(number: int) -> Json:
    chance = random.Random(number)
    what, schema = chance.choice(list(SCHEMAS.items()))
    messages = [{"role": "user", "content": f"{PASSAGE[: chance.randrange(200)]}\nDescribe {what}."}]
    body = {"messages": messages, "seed": number, "max_tokens": chance.randrange(4, 24), "temperature": number % 2}
    if number % 5 == 0:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return body


def _reply(server: Server, path: str, case: int) -> str:
    """Without what differs between two answers that say the same."""
    status, answer = server.ask(path, _in_terms_of(path, _sound_request(case)))
    if status != 200:
        return f"status {status}"
    if path == RESPONSES:
        return str([item["content"] for item in answer["output"]])
    return str(answer.get("choices") or answer.get("content", answer))


def _visit(server: Server, solo: list[str], number: int) -> str:
    """Returns what came of one client's request. Of every six, four are sound, one is dropped and one malformed."""
    chance = random.Random(number)
    case = chance.randrange(len(solo))
    path = ROUTES[case % len(ROUTES)]
    body = _in_terms_of(path, _sound_request(case))
    if number % 3:
        reply = _reply(server, path, case)
        return reply if reply.startswith("status") else "equal" if reply == solo[case] else "different"
    if number % 2:
        longer = {"stream": chance.random() < 0.5, "max_tokens": 2000} if "max_tokens" in body else {}
        with server.request(path, body | longer):
            time.sleep(chance.random())
        return "dropped"
    faults: list[Json] = [{"n": 0}, {"seed": "a"}, {"logit_bias": {"1": 101}}, {"max_tokens": -2}, {"stop": [1]}]
    wrong = [json.dumps(body | fault).encode() for fault in faults]
    malformed = chance.choice([json.dumps(body).encode()[:-9], b"[" * 9999, *wrong])
    return f"malformed, status {server.ask(path, malformed)[0]}"


def soak() -> None:
    with started(*KVCHAT, "serve", "-m", GRANITE, "--kv-dtype", "f32") as server:
        solo = [_reply(server, ROUTES[case % len(ROUTES)], case) for case in range(200)]
        outcomes = Counter[str]()
        megabytes = []
        with ThreadPoolExecutor(32) as pool:
            for done, outcome in enumerate(pool.map(partial(_visit, server, solo), range(2000)), start=1):
                outcomes[outcome] += 1
                if done % 250 == 0:
                    megabytes.append(f"{server.process.memory_info().rss / 1e6:,.0f}")
        time.sleep(1)
        state = server.ask("/cache")[1]
        row("2,000 requests from 32 clients", "; ".join(f"{count:,} {name}" for name, count in outcomes.most_common()))
        row("Memory after each 250, in MB", ", ".join(megabytes))
        row("Afterwards", "{running} running, {waiting} waiting, {usage[used]} bytes in use".format(**state))


if __name__ == "__main__":
    measures = choose((clients, protocols, overhead, prefix, newcomer, soak), sys.argv[1:], __doc__)
    print(processor())
    header("What", "Result")
    for measure in measures:
        measure()
