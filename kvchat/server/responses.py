"""Sends a job's progress to its client: as one JSON object, or as server-sent events."""

import asyncio
import json
import secrets
import time

from starlette.types import Message, Send

from .choices import Json
from .errors import ApiError
from .job import Progress
from .orders import Order
from .worker import Mailbox

STALL_S = 60  # for which a client may send or read nothing


class Responder:
    def __init__(self, order: Order, model: str, mailbox: Mailbox, send: Send) -> None:
        self._order = order
        self._mailbox = mailbox
        self._send = send
        kind = "chat.completion" + ".chunk" * order.streams if order.is_chat else "text_completion"
        prefix = "chatcmpl" if order.is_chat else "cmpl"
        reply_id = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}

    async def respond(self) -> None:
        """Raises an ApiError for as long as it can still be the status."""
        await self._next_progress()
        await (self._stream() if self._order.streams else self._send_whole())

    async def _next_progress(self) -> Progress:
        news = await self._mailbox.get()
        if isinstance(news, ApiError):
            raise news
        return news

    async def _send_whole(self) -> None:
        progress = Progress([])
        choices: list[Json] = []
        while not progress.usage:
            progress = await self._next_progress()
            choices += progress.choices
        choices.sort(key=lambda choice: choice["index"])
        body = json.dumps(self._head | {"choices": choices, "usage": progress.usage}).encode()
        await self._begin({"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, is_last=True)

    async def _stream(self) -> None:
        await self._begin({"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
        progress = Progress([])
        events: list[bytes] = []
        try:
            while not progress.usage:
                if events and self._mailbox.empty():
                    await self._write(b"".join(events))
                    events = []
                progress = await self._next_progress()
                events += [_event(self._head | {"choices": [each]}) for each in progress.choices]
            if self._order.streams_usage:
                events.append(_event(self._head | {"choices": [], "usage": progress.usage}))
            events.append(b"data: [DONE]\n\n")
        except ApiError as error:
            events.append(_event(error.body()))
        await self._write(b"".join(events), is_last=True)

    async def _begin(self, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send_in_time({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        await self._send_in_time({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _send_in_time(self, message: Message) -> None:
        async with asyncio.timeout(STALL_S):
            await self._send(message)


def _event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()
