"""The HTTP endpoints, as plain ASGI."""

import asyncio
import logging
import re
from contextlib import aclosing, suppress
from urllib.parse import parse_qsl, quote

from warmline import asgi
from warmline.asgi import Message, Probes, Receive, Send
from warmline.auth import Caller
from warmline.dialects import Dialect, dialect_at, dialect_with
from warmline.errors import NotFound, RateLimited, UseHttp, WarmlineError
from warmline_router.http import browsers
from warmline_router.http.bodies import chunks_of, is_large_upload, read_body, read_form
from warmline_router.http.options import options_from
from warmline_router.http.pages import BASIC_CHALLENGE, Pages
from warmline_router.http.recorder import Recorder, recorded_path
from warmline_router.http.side_calls import SideCalls
from warmline_router.http.sign_in import with_basic_as_a_key
from warmline_router.request import Parts, Request, Response
from warmline_router.service import Router

log = logging.getLogger(__name__)

_STATS_PAGE = "/cache-stats"
_PAGES = ("", _STATS_PAGE, "/cache-stats.json", "/metrics")
# Clients add /v1 to a base that may already end in it.
_BASE = re.compile(r"(/to/(?P<upstream>[^/]+))?(/api(?=/v1/))?(/v1(?=/|$))*(/v1beta/openai(?=/))?")
_VERSION = re.compile(r"/v1(alpha|beta)?(?=/)")


class HttpApp:
    def __init__(self, router: Router, probes: Probes | None = None) -> None:
        self._router, self._probes = router, probes or Probes()
        self._settings, self._gate = router.runtime.settings, router.runtime.gate
        self._side_calls = SideCalls(router.pipeline, router.runtime)
        self._pages = Pages(router)
        self._recorder = Recorder(router.runtime, self._settings.record) if self._settings.record else None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        base = _BASE.match(scope["path"])
        assert base is not None
        path = scope["path"][base.end() :].rstrip("/")
        if path in ("/healthz", "/readyz"):
            return await self._probes(scope, receive, send)
        headers = asgi.decoded(scope["headers"])
        if base["upstream"]:
            headers["x-warmline-upstream"] = base["upstream"]
        if scope["http_version"] == "1.0":  # All that shows of an nginx that was told to add no header.
            headers["x-warmline-forwarded"] = "1"
        query = scope["query_string"].decode("latin-1")
        dialect = dialect_at(path) or dialect_with(headers, path, query)
        path, query, from_query = dialect.received(path, query)
        headers = from_query | headers
        client = _Client(receive, send, self._probes)
        try:
            client.extra_headers = browsers.admit(headers, self._settings, is_page=path in _PAGES)
            if scope["method"] == "OPTIONS":
                await client.send(Response(200, browsers.preflight(headers), b""))
            elif headers.get("upgrade", "").lower() == "websocket":
                raise UseHttp("Warmline does not serve WebSockets; send the request over HTTP")
            elif path == _STATS_PAGE or (path in _PAGES and scope["method"] in ("GET", "HEAD")):
                await self._show(scope, path, headers, client)
            else:
                caller = await self._gate.identify(headers)
                async with self._router.pipeline.admission.admitted(caller.tenant, headers):
                    await self._proxy(scope, path, query, dialect, headers, caller, client)
        except Exception as error:
            if client.has_started:
                raise  # The server then breaks the connection, which is all that is left to say.
            if path == _STATS_PAGE or (headers.get("sec-fetch-mode") == "navigate" and path not in _PAGES):
                await client.send(await self._pages.problem(_shown(error)))
            else:
                await client.send(_error_response(_shown(error), dialect, is_page=path in _PAGES))
        return None

    async def _proxy(
        self,
        scope: Message,
        path: str,
        query: str,
        dialect: Dialect,
        headers: dict[str, str],
        caller: Caller,
        client: "_Client",
    ) -> None:
        method, settings = scope["method"], self._settings
        is_ours = bool(endpoint := dialect.endpoint_at(path))
        upload = chunks_of(client.receive) if not is_ours and is_large_upload(headers) else None
        body = (
            b""
            if upload
            else await read_body(client.receive, headers, settings.router.upstream_timeout_seconds)
        )
        now, address = self._router.runtime.clock.now(), (quote(path, safe="/:@"), query)
        request = Request(
            caller, dialect, headers, body, options_from(headers), now, settings.observe, *address
        )
        if method == "POST" and is_ours and endpoint == dialect.counting_endpoint:
            await client.relay(self._side_calls.count_tokens(request))
        elif method == "POST" and is_ours:
            if self._recorder:
                self._recorder.add(recorded_path(request), headers, body)
            client.extra_headers["x-warmline-request-id"] = request.id
            await client.relay(self._router.answer(request))
        elif method == "GET" and request.resource == "/models":
            await client.relay(self._side_calls.models(request))
        elif not is_ours and _may_be_the_providers(path, scope):
            await client.relay(await self._side_calls.forward(request, method, upload))
        else:
            raise NotFound(f"no such endpoint: {method} {scope['path'][:200]}")

    async def _show(self, scope: Message, path: str, headers: dict[str, str], client: "_Client") -> None:
        if not path:  # Also answers the probe that some clients send to a base address.
            is_browser = "text/html" in headers.get("accept", "")
            return await client.send(Response(302 if is_browser else 200, {"location": _STATS_PAGE}, b""))
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
        if path == "/metrics":
            await self._gate.identify(with_basic_as_a_key(headers), for_metrics=True)
            await self._router.pipeline.server_metrics.refresh()
            return await self._probes({"path": path}, client.receive, client.send_message)
        if path != _STATS_PAGE:
            return await client.send(await self._pages.as_json(query, headers))
        form, client.extra_headers = None, {}  # It holds users' words, so no other site may read it.
        if scope["method"] == "POST":
            browsers.admit_form(headers)
            form = await read_form(client.receive, headers)
        return await client.send(await self._pages.answer(query, headers, form))


class _Client:
    def __init__(self, receive: Receive, send: Send, probes: Probes) -> None:
        self.receive, self.send_message, self._probes = receive, send, probes
        self.extra_headers: dict[str, str] = {}
        self.has_started = False

    async def send(self, response: Response) -> None:
        self.has_started, headers = True, self.extra_headers | response.headers
        if not self._probes.ready:  # The client then reconnects, to a replica that is staying.
            headers["connection"] = "close"
        if response.body is None:
            await asgi.start(self.send_message, response.status, headers)
        else:
            await asgi.respond(self.send_message, response.status, headers, response.body)

    async def relay(self, parts: Parts) -> None:
        """Sends each part as it comes. If the client leaves, whatever the answer waits for is cancelled."""
        async with aclosing(parts):
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as patience:
                    departure = asyncio.ensure_future(self._expire_on_departure(patience))
                    try:
                        await self._send_all(parts)
                    finally:
                        departure.cancel()  # At once: a response that has been sent looks like a departure.

    async def _send_all(self, parts: Parts) -> None:
        send = self.send_message
        async for part in parts:
            if isinstance(part, bytes):
                await send({"type": "http.response.body", "body": part, "more_body": True})
            else:
                await self.send(part)
                if part.body is not None:
                    return
        await send({"type": "http.response.body"})

    async def _expire_on_departure(self, patience: asyncio.Timeout) -> None:
        await self.receive()
        patience.reschedule(0)


def _may_be_the_providers(path: str, scope: Message) -> bool:
    looks_like_an_api = (
        _VERSION.search(scope["path"]) or scope["method"] == "POST" or path.startswith("/models/")
    )
    return bool(looks_like_an_api) and path not in _PAGES and ".." not in path


def _shown(error: Exception) -> WarmlineError:
    if isinstance(error, WarmlineError):
        return error
    log.error("A request failed", exc_info=error)
    return WarmlineError("an internal error was logged")


def _error_response(error: WarmlineError, dialect: Dialect, *, is_page: bool) -> Response:
    challenge = BASIC_CHALLENGE if is_page and error.status == 401 else {}
    headers = {"content-type": "application/json"} | challenge
    if isinstance(error, RateLimited):
        headers["retry-after"] = str(error.retry_after)
    return Response(error.status, headers, dialect.error_body(error.status, str(error)))
