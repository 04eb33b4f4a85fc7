"""Sends a job's progress to its client: as one JSON object, or as server-sent events."""

import secrets
import time
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from .api_request import ApiRequest
from .errors import ApiError
from .job import Progress
from .wire import EVENT_STREAM, Json, event, json_response
from .worker import Mailbox


class Responder:
    def __init__(self, asked: ApiRequest, model: str, mailbox: Mailbox) -> None:
        self._asked = asked
        self._mailbox = mailbox
        prefix = "cmpl"
        kind = "text_completion"
        if asked.is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if asked.streams else "chat.completion"
        reply_id = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An ApiError is raised if the status is not sent yet. Later, it becomes the stream's last event."""
        first = await self._next_progress()
        if self._asked.streams:
            response = StreamingResponse(self._stream(first), 200, {"cache-control": "no-cache"}, EVENT_STREAM)
            await response.stream_response(send)  # calling it would add a second watch for the disconnect
        else:
            await json_response(await self._whole(first))(scope, receive, send)

    async def _next_progress(self) -> Progress:
        news = await self._mailbox.get()
        if isinstance(news, ApiError):
            raise news
        return news

    async def _whole(self, progress: Progress) -> Json:
        choices: list[Json] = []
        while not progress.is_last:
            progress = await self._next_progress()
            choices += progress.choices
        choices.sort(key=lambda choice: choice["index"])
        return self._head | {"choices": choices, "usage": progress.usage}

    async def _stream(self, progress: Progress) -> AsyncIterator[bytes]:
        events = self._events(progress)
        try:
            while not progress.is_last:
                if events and self._mailbox.empty():
                    yield b"".join(events)
                    events = []
                progress = await self._next_progress()
                events += self._events(progress)
            if self._asked.streams_usage:
                events.append(event(self._head | {"choices": [], "usage": progress.usage}))
            events.append(b"data: [DONE]\n\n")
        except ApiError as error:
            events.append(event(error.body()))
        yield b"".join(events)

    def _events(self, progress: Progress) -> list[bytes]:
        return [event(self._head | {"choices": [choice]}) for choice in progress.choices]
