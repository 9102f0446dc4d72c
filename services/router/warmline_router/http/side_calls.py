"""Provider endpoints that generate no cached turn: counting tokens, listing models, and the rest."""

import asyncio
from collections.abc import AsyncIterable
from dataclasses import replace

from warmline import jsonio
from warmline.dialects import DIALECTS, translation
from warmline.dialects.shapes import as_text, parse
from warmline.errors import NotFound, Unavailable
from warmline.providers import Call, Refusal
from warmline.providers.base import salted
from warmline.runtime import Runtime
from warmline.upstreams.client import Reply
from warmline.upstreams.resolving import Target
from warmline_router.attempt import make_attempt
from warmline_router.pipeline import Pipeline
from warmline_router.request import Parts, Request, Response
from warmline_router.routing.ranking import home
from warmline_router.sending.headers import credentials_for, for_client
from warmline_router.spending import require_free

# Other endpoints, such as files and batches, would show one tenant what another stored with the same key.
_SAFE_TO_SHARE = ("/embeddings", "/completions", "/responses/compact")
_GENERATING = ("/completions", "/responses/compact", *(dialect.endpoint for dialect in DIALECTS))
_LISTING_SECONDS = 20
_JSON = {"content-type": "application/json"}


class SideCalls:
    def __init__(self, pipeline: Pipeline, runtime: Runtime) -> None:
        self._pipeline, self._upstreams, self._runtime = pipeline, pipeline.upstreams, runtime

    async def count_tokens(self, request: Request) -> Parts:
        """Counts what would really be sent, and changes nothing. Counting refuses pins."""
        pipeline = self._pipeline
        choice = await pipeline.routing.first_choice(request)
        request = await pipeline.windows.hold(request, choice, dry_run=True)
        context = await pipeline.gather(request, choice, dry_run=True)
        address = choice.target.upstream.url(request.path, request.query)
        for limits in (choice.limits, replace(choice.limits, unedited=True)):
            layout = await pipeline.layouts.lay_out(
                request, context, choice := replace(choice, limits=limits), dry_run=True
            )
            attempt = make_attempt(request, context, choice, layout, tenant_pin="")
            counting = replace(attempt, call=Call(address, attempt.call.headers, attempt.call.body))
            result = await pipeline.sender.send_and_read(counting)
            if not attempt.is_edited or result.refusal in (None, Refusal.ACCOUNT, Refusal.UNAVAILABLE):
                break
        if result.failure or result.reply is None:
            raise result.failure or Unavailable("the upstream did not answer")
        yield Response(result.status, for_client(result.reply.headers), await result.reply.read())

    async def models(self, request: Request) -> Parts:
        """One upstream's list as it is; several upstreams' lists as one."""
        caller, named = request.caller, request.options.upstream
        # A caller's own key goes no further than a request that names no model would take it.
        first = self._upstreams.pool("", request.dialect, caller, named)[0]
        targets = [
            first if each is first.upstream else each.target("", request.dialect)
            for each in self._upstreams.reachable(caller.provider_key, named)
            if each.fitness(request.dialect)
            if each is first.upstream
            or (caller.may_use_configured_keys and (each.has_key or not caller.provider_key))
        ]
        replies = await asyncio.gather(*(self._list(request, target) for target in targets))
        listings = [reply for reply in replies if reply.status == 200]
        if len(listings) < 2:
            yield (listings or replies)[0]
            return
        merged = request.dialect.replies.model_list(parse(reply.body or b"") for reply in listings)
        yield Response(200, dict(_JSON), jsonio.dumps(merged))

    async def forward(
        self, request: Request, method: str, upload: AsyncIterable[bytes] | None = None
    ) -> Parts:
        """Any other endpoint, unread but for its model. An `upload` has been sent when this returns."""
        path, fields = request.resource, parse(request.body)
        model = path.removeprefix("/models/") if path.startswith("/models/") else as_text(fields.get("model"))
        pool = self._upstreams.pool(model[:512], request.dialect, request.caller, request.options.upstream)
        target = home([each for each in pool if each.key != "none"], request.tenant)
        is_open = path in _SAFE_TO_SHARE or (method == "GET" and path.startswith("/models/"))
        if not is_open and (self._runtime.settings.needs_keys or target.key == "configured"):
            raise NotFound("Warmline does not serve this endpoint where an upstream is shared")
        if allowance := request.caller.allowance:
            require_free(allowance, method, model, fields, target)
        if fields and path in _GENERATING and target.route.cache_salt:
            request = replace(
                request, body=jsonio.dumps(salted(fields, self._pipeline.tenant_pin(request.tenant)))
            )
        if upload:
            return _relayed(await self._send(request, target, method, upload))
        return self._forwarded(request, target, method)

    async def _forwarded(self, request: Request, target: Target, method: str) -> Parts:
        async for part in _relayed(await self._send(request, target, method)):
            yield part

    async def _list(self, request: Request, target: Target) -> Response:
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                reply = await self._send(request, target, "GET")
                body = translation(request.dialect, target.dialect).models(await reply.read())
        except NotFound as error:
            return Response(404, dict(_JSON), request.dialect.error_body(404, str(error)))
        except (Unavailable, TimeoutError) as error:
            message = str(error) or "the upstream did not answer in time"
            return Response(503, dict(_JSON), request.dialect.error_body(503, message))
        return Response(reply.status, for_client(reply.headers), body)

    async def _send(
        self, request: Request, target: Target, method: str, upload: AsyncIterable[bytes] | None = None
    ) -> Reply:
        sizes = ("content-length", "content-encoding") if upload else ()
        headers = {**target.dialect.headers, **request.passed_headers}
        headers |= {name: request.headers[name] for name in sizes if name in request.headers}
        is_translated = target.dialect is not request.dialect
        credentials = credentials_for(request.caller, request.headers, target, is_translated=is_translated)
        call = Call(target.upstream.url(request.path, request.query), headers, request.body, method)
        timeout = self._runtime.settings.router.upstream_timeout_seconds
        return await self._runtime.client.call(target.provider, call, credentials, timeout, upload)


async def _relayed(reply: Reply) -> Parts:
    async with reply as chunks:
        yield Response(reply.status, for_client(reply.headers), None)
        async for chunk in chunks:
            yield chunk
