"""Provider endpoints that generate no cached turn: counting tokens, listing models, and the rest."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from warmline import dialects, jsonio
from warmline.errors import InvalidRequest, NotFound, Unavailable
from warmline.jsonio import Json
from warmline.runtime import Runtime
from warmline.upstreams.client import Reply
from warmline.upstreams.hosts import Host
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_MESSAGES
from warmline_router import outgoing
from warmline_router.messages import Parts, Request, Response
from warmline_router.pipeline import Pipeline
from warmline_router.routing.healing import REFUSALS
from warmline_router.routing.ranking import home
from warmline_router.sending import headers

_PINS = ("metadata", "session_id", "provider", "cache_salt")  # Counting refuses them.
# Other endpoints, such as files and batches, would show one tenant what another stored with the same key.
_SAFE_TO_SHARE = ("/embeddings", "/completions", "/responses/compact", "/responses/input_tokens")
_LISTING_SECONDS = 20


class SideCalls:
    def __init__(self, pipeline: Pipeline, runtime: Runtime) -> None:
        self._pipeline, self._hosts, self._provider = pipeline, pipeline.hosts, runtime.provider
        self._is_shared = runtime.settings.needs_keys
        self._timeout = runtime.settings.router.upstream_timeout_seconds

    async def count_tokens(self, request: Request) -> Response:
        """Counts what would really be sent, and changes nothing."""
        turn = await self._pipeline.begin(request, dry_run=True)
        while True:
            await self._pipeline.lay_out(turn, dry_run=True)
            body = _without_our_pins(turn.sent, turn.document) if turn.sent_layout else turn.sent
            reply = await self._provider.send(
                outgoing.upstream_url(turn, "/count_tokens"), turn.sent_headers, body, timeout=self._timeout
            )
            content = await reply.read()
            if reply.status not in REFUSALS or turn.step.own or not turn.is_edited:
                return Response(reply.status, headers.for_client(reply.headers), content)
            turn.step = replace(turn.step, own=True)

    async def models(self, request: Request) -> Response:
        """One upstream's list as it is; several upstreams' lists as one."""
        key = request.caller.provider_key
        hosts = self._hosts.reachable(key)
        # A caller's own key goes no further than a request that names no model would take it.
        trusted = self._hosts.pool("", request.dialect, key)[0].host
        hosts = [
            host for host in hosts if host is trusted or not key or headers.uses_configured_key(request, host)
        ]
        replies = await asyncio.gather(*(self._list(request, host) for host in hosts))
        listings = [reply for reply in replies if reply.status == 200]
        if len(listings) < 2:
            return (listings or replies)[0]
        models = {str(model.get("id")): model for reply in listings for model in _models_in(reply)}
        merged = {"object": "list", "data": list(models.values()), "has_more": False}
        return Response(200, {"content-type": "application/json"}, jsonio.dumps(merged))

    async def forward(self, request: Request, method: str, path: str) -> Parts:
        """Any other endpoint, unread."""
        model = path.removeprefix("/models/") if path.startswith("/models/") else _model_in(request.body)
        pool = self._hosts.pool(model[:512], request.dialect, request.caller.provider_key)
        host = home(pool, request.caller.tenant).host
        is_open = path in _SAFE_TO_SHARE or (method == "GET" and path.startswith("/models/"))
        if not is_open and (self._is_shared or headers.uses_configured_key(request, host)):
            raise NotFound("Warmline does not serve this endpoint where an upstream is shared")
        return self._relayed(request, host, method, path)

    async def _relayed(self, request: Request, host: Host, method: str, path: str) -> Parts:
        reply = await self._send(request, host, method, path)
        async with reply as chunks:
            yield Response(reply.status, headers.for_client(reply.headers), None)
            async for chunk in chunks:
                yield chunk

    async def _list(self, request: Request, host: Host) -> Response:
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                reply = await self._send(request, host, "GET", "/models")
                body = await reply.read()
        except (Unavailable, TimeoutError) as error:
            message = str(error) or "the upstream did not answer in time"
            return Response(
                503, {"content-type": "application/json"}, dialects.error_body(request.dialect, 503, message)
            )
        if request.dialect == DIALECT_CHAT and host.mode == "anthropic-bp":
            body = dialects.models_to_chat(body)
        return Response(reply.status, headers.for_client(reply.headers), body)

    async def _send(self, request: Request, host: Host, method: str, path: str) -> Reply:
        dialect = DIALECT_MESSAGES if host.mode == "anthropic-bp" else request.dialect
        sending = headers.for_upstream(request, headers.passed_on(request.headers), host, dialect)
        return await self._provider.send(
            host.url(path, request.query), sending, request.body, method, self._timeout
        )


def _without_our_pins(body: bytes, client: Json) -> bytes:
    laid_out = {name: value for name, value in jsonio.loads(body).items() if name not in _PINS}
    return jsonio.dumps(laid_out | {name: client[name] for name in _PINS if name in client})


def _model_in(body: bytes) -> str:
    with suppress(InvalidRequest):
        return str(jsonio.loads(body).get("model", ""))
    return ""


def _models_in(listing: Response) -> list[Json]:
    with suppress(InvalidRequest):
        if isinstance(models := jsonio.loads(listing.body or b"").get("data"), list):
            return [model for model in models if isinstance(model, dict)]
    return []
