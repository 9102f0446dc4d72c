"""The router's RPCs. Each turns its message into a `Request` and hands it to the pipeline."""

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from warmline import dialects, jsonio
from warmline.auth import CREDENTIAL_HEADERS, Caller
from warmline.errors import InvalidRequest, TooLarge, Unavailable
from warmline.runtime import Runtime
from warmline.settings import MAX_BODY_BYTES
from warmline.v1 import router_pb2 as rpc
from warmline.v1.common_pb2 import DIALECT_MESSAGES, Dialect, ForgetRequest, ForgetResponse
from warmline_router.messages import Request, Response
from warmline_router.peers import Peers
from warmline_router.pipeline import Pipeline

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

_Call = rpc.CompleteRequest | rpc.StreamRequest | rpc.ResolveRequest


class Router:
    """`services` has the assembler, summarizer, stats and answers by name: the objects, or `Remote`s."""

    def __init__(self, runtime: Runtime, services: Mapping[str, object]) -> None:
        self.runtime, self.services = runtime, services
        self.peers = Peers(services, runtime.settings.cluster.deadline_seconds)
        self.pipeline = Pipeline(runtime, self.peers)

    async def complete(self, call: rpc.CompleteRequest, caller: Caller) -> rpc.CompleteResponse:
        request = self._request(call, caller, stream=False)
        with self.pipeline.admission.admitted(caller.tenant, request.headers):
            response, *chunks = [part async for part in await self.pipeline.answer(request)]
        assert isinstance(response, Response)
        body = response.body or b"".join(chunk for chunk in chunks if isinstance(chunk, bytes))
        return rpc.CompleteResponse(
            status=response.status,
            headers=response.headers,
            body=body,
            dialect=request.dialect,
            text=dialects.reply_text(body, request.dialect),
            usage=response.usage,
        )

    async def stream(
        self, call: rpc.StreamRequest, caller: Caller
    ) -> AsyncGenerator[rpc.StreamResponse, None]:
        request = self._request(call, caller, stream=True)
        with self.pipeline.admission.admitted(caller.tenant, request.headers):
            async with aclosing(await self.pipeline.answer(request)) as parts:
                async for part in parts:
                    if isinstance(part, bytes):
                        yield rpc.StreamResponse(data=part)
                    else:
                        response = part
                        yield rpc.StreamResponse(
                            status=part.status,
                            headers=part.headers,
                            dialect=request.dialect,
                            data=part.body or b"",
                        )
        yield rpc.StreamResponse(usage=response.usage)

    async def resolve(self, call: rpc.ResolveRequest, caller: Caller) -> rpc.ResolveResponse:
        turn = await self.pipeline.begin(self._request(call, caller, stream=False), dry_run=True)
        await self.pipeline.lay_out(turn, dry_run=True)
        resolved = rpc.ResolveResponse(route=turn.target.route, session=turn.session)
        resolved.route.max_ttl = turn.step.max_ttl
        resolved.route.url = resolved.route.url.partition("?")[0]  # A configured query may hold a secret.
        if layout := turn.sent_layout:
            resolved.pin, resolved.opening_hash = layout.pin, layout.opening_hash
            resolved.blocks.extend(layout.blocks)
            resolved.edits.extend(layout.edits)
        return resolved

    async def forget(self, call: ForgetRequest, caller: Caller) -> ForgetResponse:
        asked = (peer.wait_for("forget", call, caller) for peer in self.peers.all)
        records, failed = 0, set()
        for peer, result in zip(
            self.peers.all, await asyncio.gather(*asked, return_exceptions=True), strict=True
        ):
            if isinstance(result, Exception):
                peer.note_failure(result)
                failed.add(peer.name)
            elif isinstance(result, ForgetResponse):
                records += result.records
        records += await self.pipeline.pools.forget(caller.tenant, call.session)
        if not call.session:
            records += await self.pipeline.health.findings.erase(caller.tenant)
        await self.runtime.erasures.scrub()
        if failed:
            raise Unavailable(f"not erased from {', '.join(sorted(failed))}; try again")
        return ForgetResponse(records=records)

    def _request(self, call: _Call, caller: Caller, *, stream: bool) -> Request:
        if call.dialect not in Dialect.values():
            raise InvalidRequest("dialect: not one that this version knows")
        if call.HasField("conversation"):
            model = call.conversation.model[:512]
            dialect = (
                call.dialect
                or self.pipeline.hosts.pool(model, call.dialect, caller.provider_key)[0].route.dialect
            )
            document, body = dialects.typed_request(call.conversation, dialect), b""
        elif body := call.body:
            dialect = call.dialect or DIALECT_MESSAGES
            document = jsonio.loads(body)
        else:
            raise InvalidRequest("a body or a conversation is required")
        if bool(document.get("stream")) != stream:
            document = {name: value for name, value in document.items() if stream or name != "stream_options"}
            document, body = document | {"stream": stream}, b""
        body = body or jsonio.dumps(document)
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge("the request is larger than 32 MB")
        volatile = [*call.conversation.volatile, *call.volatile]
        return Request(caller, dialect, _checked(call.headers), body, call.options, "", volatile, document)


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise InvalidRequest(f"headers: {name[:80]!r} is not a valid HTTP header")
    return {name.lower(): value for name, value in headers.items() if name.lower() not in CREDENTIAL_HEADERS}
