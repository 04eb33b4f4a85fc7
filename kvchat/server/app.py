"""The routes, and the life of a request on the event loop."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from json import JSONDecodeError

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvchat import Engine, KvchatError
from kvchat.core.strict_json import parse_json
from kvchat.internals import OutputSpec

from .connections import STALL_S, until_disconnected
from .errors import ApiError
from .guard import Access, Guard
from .job import Job, salt_for
from .protocols import EXCHANGES, QUESTIONS, error_response
from .protocols.exchange import Exchange, Question
from .sending import Responder
from .store import Store
from .wire import MAX_BODY_BYTES, Json, json_response
from .worker import Mailbox, Worker

MAX_SAMPLED_BYTES = 16 << 20
DRAWING_WIDTH = 100


class Service:
    def __init__(self, model: str, worker: Worker, access: Access, max_queue: int) -> None:
        self._model = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvchat"}
        self._worker = worker
        self._access = access
        self._max_queue = max_queue
        self._queued = Counter[str | None]()  # by client
        self._stores = defaultdict[str | None, Store](Store)  # likewise
        self._trials = ThreadPoolExecutor(8, "kvchat-grammars")  # so that tools tried before wait for no slow schema

    def app(self) -> ASGIApp:
        routes = [
            Route("/health", self._health),
            Route("/cache", self._cache),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            *(Route(path, partial(self._exchange, each), methods=["POST"]) for path, each in EXCHANGES.items()),
            *(Route(path, partial(self._question, each), methods=["POST"]) for path, each in QUESTIONS.items()),
        ]
        middleware = [
            Middleware(Guard, self._access.check_source),
            # The check above refuses foreign pages. The key comes after CORS, since a preflight request has none.
            Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]),
            Middleware(Guard, self._access.check_key),
        ]
        handlers = dict.fromkeys((HTTPException, ApiError, KvchatError, Exception), _error_response)
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    def _require_model(self) -> None:
        if not self._worker.is_ready:
            raise ApiError(503, "The model is loading. Try again shortly.")

    async def _health(self, request: Request) -> Response:
        self._require_model()
        return json_response({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: Request) -> Response:
        return json_response(self._model)

    async def _cache(self, request: Request) -> Response:
        self._require_model()
        client = self._access.client_of(request.scope)
        state = await self._worker.ask(partial(_describe_cache, salt_for(client, None)))
        return json_response(state | {"stored": self._stores[client].nbytes})

    async def _exchange(self, protocol: type[Exchange], request: Request) -> ASGIApp:
        body = await _read_body(request)
        client = self._access.client_of(request.scope)
        exchange = protocol(_as_json(body), str(self._model["id"]), self._stores[client])
        if len(body) * exchange.asked.samples > MAX_SAMPLED_BYTES:  # each sample has a copy of its prompt
            raise ApiError(400, f"The body's size times n is over {MAX_SAMPLED_BYTES >> 20} MiB. Lower n.", "n")
        return partial(self._run, partial(self._respond, exchange, client), client, exchange.asked.choices)

    async def _question(self, read: Callable[[object], Question], request: Request) -> ASGIApp:
        question = read(_as_json(await _read_body(request)))
        return partial(self._run, partial(self._answer, question), self._access.client_of(request.scope), 1)

    @contextmanager
    def _in_queue(self, client: str | None, replies: int) -> Iterator[None]:
        """Each key has a queue. Several people may share one, so a request takes at most half of what is left."""
        places = min(replies, math.ceil(self._max_queue / 2))
        left = self._max_queue - self._queued[client]
        if places > math.ceil(left / 2):
            remedy = "Try again, lower n, or raise --max-queue." if left else "Try again, or raise --max-queue."
            raise ApiError(429, f"Too many replies are under way or waiting. {remedy}")
        self._queued[client] += places
        try:
            yield
        finally:
            self._queued[client] -= places

    async def _run(
        self, respond: ASGIApp, client: str | None, replies: int, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """uvicorn cancels nothing when a client leaves, so a second task watches for the disconnect."""
        with self._in_queue(client, replies):
            responding = asyncio.ensure_future(respond(scope, receive, send))
            leaving = asyncio.create_task(until_disconnected(receive))
            try:
                await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
                if responding.done():
                    responding.result()
            finally:
                responding.cancel()
                leaving.cancel()

    async def _respond(
        self, exchange: Exchange, client: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        options = exchange.asked.options
        if OutputSpec(options).needs_grammar:  # the engine would try it too, but others would have to wait meanwhile
            await asyncio.wrap_future(self._trials.submit(self._worker.try_grammars, options))
        job = Job(exchange.asked, client)
        mailbox: Mailbox = asyncio.Queue()
        self._worker.submit(job, mailbox)
        try:
            await Responder(exchange, job, mailbox).respond(scope, receive, send)
        finally:
            job.is_withdrawn = True

    async def _answer(self, question: Question, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._worker.ask(question))(scope, receive, send)


async def _read_body(request: Request) -> bytearray:
    """starlette's own limit on bodies would not answer in the protocol's form."""
    too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {STALL_S} s. Send it again.") from None
    return body


def _as_json(body: bytearray) -> object:
    try:
        return parse_json(body.decode("utf-8-sig"))
    except (JSONDecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from error


def _describe_cache(salt: str | None, engine: Engine) -> Json:
    strategy = engine.strategy
    running, waiting = engine.count_replies()
    return {
        "running": running,
        "waiting": waiting,
        "strategy": str(strategy),
        "max_batch": strategy.max_batch,
        "context": strategy.context,
        "usage": asdict(strategy.usage()),
        "max_kept": strategy.cache_manager.max_kept_bytes,
        "paused": engine.paused_bytes,
        "drawing": engine.draw_cache(DRAWING_WIDTH, cache_salt=salt),
    }


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"POST {', '.join([*EXCHANGES, *QUESTIONS])}, and GET /v1/models, /health and /cache"
        error = ApiError(error.status_code, f"{error.detail}. This server answers {routes}.")
    return error_response(request.scope, error)
