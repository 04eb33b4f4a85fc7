"""Sends a job's progress to its client: as one JSON object, or as server-sent events."""

import json
import secrets
import time

from starlette.types import Send

from .api_request import ApiRequest
from .errors import ApiError
from .job import Progress
from .wire import EVENT_STREAM, Json, event
from .worker import Mailbox


class Responder:
    def __init__(self, asked: ApiRequest, model: str, mailbox: Mailbox, send: Send) -> None:
        self._asked = asked
        self._mailbox = mailbox
        self._send = send
        prefix = "cmpl"
        kind = "text_completion"
        if asked.is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if asked.streams else "chat.completion"
        reply_id = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}

    async def respond(self) -> None:
        """An ApiError is raised if the status is not sent yet. Later, it becomes the stream's last event."""
        first = await self._next_progress()
        await (self._stream(first) if self._asked.streams else self._send_whole(first))

    async def _next_progress(self) -> Progress:
        news = await self._mailbox.get()
        if isinstance(news, ApiError):
            raise news
        return news

    async def _send_whole(self, progress: Progress) -> None:
        choices: list[Json] = []
        while not progress.is_last:
            progress = await self._next_progress()
            choices += progress.choices
        choices.sort(key=lambda choice: choice["index"])
        body = json.dumps(self._head | {"choices": choices, "usage": progress.usage}).encode()
        await self._begin({"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, is_last=True)

    async def _stream(self, progress: Progress) -> None:
        await self._begin({"content-type": EVENT_STREAM, "cache-control": "no-cache"})
        events = self._events(progress)
        try:
            while not progress.is_last:
                if events and self._mailbox.empty():
                    await self._write(b"".join(events))
                    events = []
                progress = await self._next_progress()
                events += self._events(progress)
            if self._asked.streams_usage:
                events.append(event(self._head | {"choices": [], "usage": progress.usage}))
            events.append(b"data: [DONE]\n\n")
        except ApiError as error:
            events.append(event(error.body()))
        await self._write(b"".join(events), is_last=True)

    def _events(self, progress: Progress) -> list[bytes]:
        return [event(self._head | {"choices": [choice]}) for choice in progress.choices]

    async def _begin(self, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
