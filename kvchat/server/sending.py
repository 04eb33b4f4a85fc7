"""Sends a job's progress to its client, as one JSON object or as server-sent events, and keeps the client waiting."""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from .errors import ApiError, as_api_error
from .job import Job
from .protocols.exchange import Exchange
from .wire import Json, json_response
from .worker import Mailbox

PING_S = 10
PATIENCE_S = 240  # for a whole answer. Node's clients give up after 300 s without a header.
LAST_WORDS = "kvchat.last_words"  # in the scope of a stream that has begun: its last events, given an error

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_JSON_HEADERS = [(b"content-type", b"application/json")]


class Responder:
    def __init__(self, exchange: Exchange, job: Job, mailbox: Mailbox) -> None:
        self._exchange = exchange
        self._job = job
        self._mailbox = mailbox
        self._unsent: list[bytes] = []
        self._is_done = False

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An ApiError is raised if the status is not sent yet. Later, it is the last thing that is sent."""
        exchange = self._exchange
        await self._take_progress()
        self._add(exchange.opening(self._job))
        if not exchange.streams and await self._is_done_within(PATIENCE_S):
            return await json_response(exchange.whole())(scope, receive, send)
        headers = _STREAM_HEADERS if exchange.streams else _JSON_HEADERS
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if exchange.streams:
            scope[LAST_WORDS] = self._last_words
        try:
            while not self._is_done:
                await _send_body(send, self._take_unsent(), has_more=True)
                await self._wait_for_something_to_send()
            last = self._take_unsent() + (exchange.trailer if exchange.streams else _as_bytes(exchange.whole()))
            return await _send_body(send, last, has_more=False)
        except Exception as error:
            last = self._last_words(as_api_error(error, exchange.renamed))
            # A whole answer is left unfinished, or its client would take the error for a reply.
            return await _send_body(send, last, has_more=not exchange.streams)

    async def _is_done_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._is_done:
                    await self._take_progress()
        return self._is_done

    async def _wait_for_something_to_send(self) -> None:
        try:
            async with asyncio.timeout(PING_S):
                while not (self._is_done or (self._unsent and self._mailbox.empty())):
                    await self._take_progress()
        except TimeoutError:
            self._unsent.append(self._exchange.ping() if self._exchange.streams else b" ")

    async def _take_progress(self) -> None:
        news = await self._mailbox.get()
        if isinstance(news, Exception):
            raise as_api_error(news, self._exchange.renamed)
        for index, delta in news.deltas.items():
            self._add(self._exchange.write(index, delta))
        if news.summary:
            self._add(self._exchange.closing(news.summary))
            self._is_done = True

    def _add(self, events: Iterator[Json]) -> None:
        if self._exchange.streams:
            self._unsent += map(self._exchange.frame, events)
        else:
            deque(events, maxlen=0)

    def _take_unsent(self) -> bytes:
        data = b"".join(self._unsent)
        self._unsent.clear()
        return data

    def _last_words(self, error: ApiError) -> bytes:
        exchange = self._exchange
        if not exchange.streams:
            return _as_bytes(exchange.error_body(error))
        return self._take_unsent() + exchange.frame(exchange.failure(error))


def _as_bytes(body: Json) -> bytes:
    return json.dumps(body).encode()


async def _send_body(send: Send, data: bytes, has_more: bool) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": has_more})
