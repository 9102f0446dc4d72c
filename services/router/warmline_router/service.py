"""The router's RPCs. Each turns its message into a `Request` and hands it to the pipeline."""

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from warmline.auth import CREDENTIAL_HEADERS, Caller
from warmline.dialects import dialect_of, reply_text
from warmline.errors import InvalidRequest, TooLarge, Unavailable
from warmline.runtime import Runtime
from warmline.settings import MAX_BODY_BYTES
from warmline.v1 import router_pb2 as rpc
from warmline.v1.common_pb2 import ForgetRequest, ForgetResponse
from warmline_router.peers import Peers, Services
from warmline_router.pipeline import Pipeline
from warmline_router.request import Parts, Request, Response
from warmline_router.routing.fallback import with_fallback

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

_Call = rpc.CompleteRequest | rpc.StreamRequest | rpc.ResolveRequest


class Router:
    def __init__(self, runtime: Runtime, services: Services) -> None:
        self.runtime, self.services = runtime, services
        self.peers = Peers(services, runtime.settings.cluster.deadline_seconds)
        self.pipeline = Pipeline(runtime, self.peers)

    def answer(self, request: Request) -> Parts:
        return with_fallback(request, self.runtime.settings.router.fallback_models, self.pipeline.answer)

    async def complete(self, call: rpc.CompleteRequest, caller: Caller) -> rpc.CompleteResponse:
        request = self._request(call, caller, stream=False)
        async with self.pipeline.admission.admitted(caller.tenant, request.headers):
            response, *chunks = [part async for part in self.answer(request)]
        assert isinstance(response, Response)
        body = response.body or b"".join(chunk for chunk in chunks if isinstance(chunk, bytes))
        return rpc.CompleteResponse(
            status=response.status,
            headers=response.headers,
            body=body,
            dialect=request.dialect.id,
            text=reply_text(body, request.dialect.id),
            usage=response.usage,
        )

    async def stream(
        self, call: rpc.StreamRequest, caller: Caller
    ) -> AsyncGenerator[rpc.StreamResponse, None]:
        request = self._request(call, caller, stream=True)
        async with self.pipeline.admission.admitted(caller.tenant, request.headers):  # noqa: SIM117
            async with aclosing(self.answer(request)) as parts:
                async for part in parts:
                    if isinstance(part, bytes):
                        yield rpc.StreamResponse(data=part)
                    else:
                        response = part
                        yield rpc.StreamResponse(
                            status=part.status,
                            headers=part.headers,
                            dialect=request.dialect.id,
                            data=part.body or b"",
                        )
        yield rpc.StreamResponse(usage=response.usage)

    async def resolve(self, call: rpc.ResolveRequest, caller: Caller) -> rpc.ResolveResponse:
        request, pipeline = self._request(call, caller, stream=False), self.pipeline
        choice = await pipeline.routing.first_choice(request)
        request = await pipeline.windows.hold(request, choice, dry_run=True)
        context = await pipeline.gather(request, choice, dry_run=True)
        attempt = await pipeline.attempt(request, context, choice, dry_run=True)
        resolved = rpc.ResolveResponse(
            route=choice.route, session=attempt.session, pin=attempt.pin, edits=attempt.edits
        )
        resolved.route.url = resolved.route.url.partition("?")[0]  # A configured query may hold a secret.
        if layout := attempt.sent_layout:
            resolved.opening_hash = layout.opening_hash
            resolved.blocks.extend(layout.blocks)
        return resolved

    async def forget(self, call: ForgetRequest, caller: Caller) -> ForgetResponse:
        peers, routing = self.peers.all, self.pipeline.routing
        asked = (peer.or_none(peer.service.forget(call, caller.through_service())) for peer in peers)
        answers = await asyncio.gather(*asked)
        records = sum(answer.records for answer in answers if answer)
        records += await routing.seats.records.erase(caller.tenant, call.session)
        if not call.session:
            records += await routing.host_health.findings.erase(caller.tenant)
        await self.runtime.erasures.scrub()
        if failed := [peer.name for peer, answer in zip(peers, answers, strict=True) if answer is None]:
            raise Unavailable(f"not erased from {', '.join(sorted(failed))}; try again")
        return ForgetResponse(records=records)

    def _request(self, call: _Call, caller: Caller, *, stream: bool) -> Request:
        dialect, conversation = dialect_of(call.dialect), call.conversation
        if call.HasField("conversation"):
            if not call.dialect:
                pool = self.pipeline.upstreams.pool(
                    conversation.model[:512], None, caller, call.options.upstream
                )
                dialect = pool[0].dialect
            prompt = dialect.typed(conversation).streamed(stream)
        elif call.body:
            prompt = dialect.read(call.body).streamed(stream)
        else:
            raise InvalidRequest("a body or a conversation is required")
        if len(prompt.body) > MAX_BODY_BYTES:
            raise TooLarge("the request is larger than 32 MB")
        now, observe, volatile = (
            self.runtime.clock.now(),
            self.runtime.settings.observe,
            [*conversation.volatile, *call.volatile],
        )
        request = Request(
            caller,
            dialect,
            _checked(call.headers),
            prompt.body,
            call.options,
            now,
            observe,
            prompt.addressed(dialect.endpoint),
            dialect.stream_query if stream else "",
            volatile,
        )
        vars(request)["prompt"] = prompt  # Spares a second parse.
        return request


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise InvalidRequest(f"headers: {name[:80]!r} is not a valid HTTP header")
    return {name.lower(): value for name, value in headers.items() if name.lower() not in CREDENTIAL_HEADERS}
