"""The HTTP server. It listens on loopback, and gives each episode an address and a key of its own."""

import asyncio
import hmac
import itertools
import secrets
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from real_hpc.rollout.agents.protocol import (
    MODELS,
    MOST_BODY_BYTES,
    Answer,
    ChatRequest,
    Refusal,
    completion,
    event_stream,
    read_request,
)
from real_hpc.rollout.agents.user_agent import LOOPBACK

BACKLOG = 8192
HEARTBEAT_SECONDS = 20.0
"""A reply that takes longer begins with white space, so that the client's time-out does not end it."""

Ask = Callable[[ChatRequest], list[asyncio.Future[Answer]]]
"""Gives a future for each choice, or raises a `Refusal`. A future is cancelled if the client goes away."""


class Access(NamedTuple):
    name: str
    base_url: str
    api_key: str


class Endpoint:
    """Use it only on the thread of the event loop that opened it."""

    def __init__(self) -> None:
        self._names = map(str, itertools.count())
        self._admitted: dict[str, tuple[bytes, Ask]] = {}

    async def open(self) -> None:
        application = web.Application(client_max_size=MOST_BODY_BYTES)
        application.router.add_route("*", "/episodes/{name}/v1/{path:.*}", self._serve)
        application.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.1,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, backlog=BACKLOG).start()
        self._port = self._runner.addresses[0][1]

    async def close(self) -> None:
        await self._runner.cleanup()

    def admit(self, ask: Ask) -> Access:
        name = next(self._names)
        key = f"sk-{secrets.token_hex(24)}"
        self._admitted[name] = f"Bearer {key}".encode(), ask
        return Access(name, f"http://{LOOPBACK}:{self._port}/episodes/{name}/v1", key)

    def revoke(self, access: Access) -> None:
        del self._admitted[access.name]

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        try:
            self._authorize(http)
            route = http.method, http.match_info["path"].strip("/")
            if route == ("GET", "models"):
                return web.json_response(MODELS)
            if route != ("POST", "chat/completions"):
                raise Refusal("Only POST /chat/completions and GET /models are served.", "unknown_url", 404)
            request = read_request(await _body(http))
            futures = self._authorize(http)(request)  # The episode may have ended while its body came.
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        try:
            return await _respond(http, request, futures)
        finally:
            for future in futures:
                future.cancel()

    def _authorize(self, http: web.Request) -> Ask:
        expected, ask = self._admitted.get(http.match_info.get("name", ""), (b"", None))
        given = http.headers.get("Authorization", "").encode(errors="replace")
        if ask is None or not hmac.compare_digest(given, expected):
            raise Refusal("This is not the key of a running episode at this address.", "invalid_api_key", 401)
        return ask


async def _body(http: web.Request) -> bytes:
    too_large = Refusal(f"A body may have at most {MOST_BODY_BYTES // 2**20} MiB.", "request_too_large", 413)
    if (http.content_length or 0) > MOST_BODY_BYTES:
        raise too_large
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None


async def _respond(
    http: web.Request, request: ChatRequest, futures: list[asyncio.Future[Answer]]
) -> web.StreamResponse:
    kind = "text/event-stream" if request.stream else "application/json"
    response = web.StreamResponse(headers={"Content-Type": kind})
    while (await asyncio.wait(futures, timeout=HEARTBEAT_SECONDS))[1]:
        await response.prepare(http)
        await response.write(b"\n")
    answers = [future.result() for future in futures]
    body = event_stream(request, answers) if request.stream else completion(request, answers)
    if not response.prepared:
        return web.Response(body=body, content_type=kind)
    await response.write_eof(body)
    return response
