"""The router's side of stored answers: ask first, serve a hit, and otherwise offer the reply for keeping."""

import asyncio
import logging
import time
from contextlib import aclosing

from google.protobuf.message import Message

from warmline import dialects, jsonio
from warmline.auth import Caller
from warmline.dialects.shapes import as_object, as_objects
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.prompt.blocks import THINKING_KINDS
from warmline.runtime import Runtime
from warmline.settings.answers import MOST_TAGS, AnswerSettings, profile_named
from warmline.v1 import answers_pb2 as pb
from warmline.v1.common_pb2 import DIALECT_CHAT, Usage
from warmline.v1.stats_pb2 import LAYER_RESULT, LAYER_SEMANTIC, UsageRecord
from warmline_router.messages import Parts, Response
from warmline_router.peers import Peer
from warmline_router.reporting.accounting import is_cached_without_us, one_line
from warmline_router.reporting.outbox import Outbox
from warmline_router.turn import Turn

log = logging.getLogger("warmline.requests")


_HEADER = "x-warmline-cache"
_PROVIDER_HEADERS = ("anthropic-", "openai-")
_CHAT_THINKING = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_STREAM_OVERHEAD = 16  # A stream is many times the size of the reply that it spells.
_PROBE = pb.LookupRequest(profile="creative")  # Answered without any work.


def lookup_for(turn: Turn, settings: AnswerSettings) -> pb.LookupRequest | None:
    """`None` unless the request or its tenant asks for stored answers."""
    request = turn.request
    if turn.untouched or not (request.options.answers or settings.tenants) or turn.own is None:
        return None
    profile = profile_named(request.options.answers) if request.options.answers else _standing(turn, settings)
    directives = _listed(request.headers.get("cache-control", "").lower())
    if profile in (None, "creative") or "no-store" in directives:
        return None
    if len(tags := _listed(request.headers.get("x-warmline-tags", ""))) > MOST_TAGS:
        raise InvalidRequest(f"x-warmline-tags: at most {MOST_TAGS} are allowed")
    obeyed = sorted(each for each in turn.headers.items() if each[0].startswith(_PROVIDER_HEADERS))
    context = [turn.model, request.query, obeyed, turn.context.context.daily, list(request.volatile)]
    return pb.LookupRequest(
        body=request.body,
        dialect=request.dialect,
        upstream=" ".join(
            sorted(f"{each.host.name}={each.route.url.partition('?')[0]}" for each in turn.pool)
        ),
        profile=profile,
        version=request.options.version,
        tags=tags,
        context=[jsonio.dumps(context).decode()],
        refresh=not {"no-cache", "max-age=0"}.isdisjoint(directives),
    )


def _standing(turn: Turn, settings: AnswerSettings) -> str | None:
    """Someone who samples wants another answer each time, unless the route is known not to."""
    if (tenant := settings.tenants.get(turn.tenant) or settings.tenants.get("*")) is None:
        return None
    names = {turn.model, turn.document.get("model"), *(each.host.name for each in turn.pool)}
    applies = turn.document.get("temperature") == 0 or not names.isdisjoint(tenant.routes)
    return tenant.profile if applies else None


def _listed(header: str) -> list[str]:
    return [item for each in header.split(",") if (item := each.strip())]


class StoredAnswers:
    def __init__(self, runtime: Runtime, service: Peer, outbox: Outbox) -> None:
        self._runtime, self._service, self._outbox = runtime, service, outbox
        self._probe: asyncio.Task[None] | None = None
        self._is_stalled = False

    def around(self, turn: Turn, fetching: Parts) -> Parts:
        """`fetching` calls the provider. It is only started if no stored answer will do."""
        lookup = lookup_for(turn, self._runtime.settings.answers)
        return fetching if lookup is None else self._answer(turn, lookup, fetching)

    async def _answer(self, turn: Turn, lookup: pb.LookupRequest, fetching: Parts) -> Parts:
        found = await self._look_up(lookup, turn.request.caller)
        if found.HasField("hit"):
            self._record(turn, found.hit)
            for part in _served(turn, found.hit):
                yield part
            return
        if found.ticket and not lookup.refresh:
            turn.missed_layers = (
                [LAYER_RESULT, LAYER_SEMANTIC] if found.searched_by_meaning else [LAYER_RESULT]
            )
        offer = _Offer(self._runtime, self._service, turn, found) if found.ticket else None
        try:
            async with aclosing(fetching):
                async for part in fetching:
                    if isinstance(part, Response):
                        part.headers[_HEADER] = "miss"
                    if offer:
                        await offer.add(part)
                    yield part
        finally:
            if offer:
                offer.end()

    async def _look_up(self, lookup: pb.LookupRequest, caller: Caller) -> pb.LookupResponse:
        """A lookup may rightly wait minutes for a leader, so it is given up only if a probe fails too."""
        if self._is_stalled:
            self._start_probe(caller)
            return pb.LookupResponse()
        asking = asyncio.ensure_future(self._service.wait_for("lookup", lookup, caller))
        try:
            while not asking.done() and not self._is_stalled:
                await asyncio.wait([asking], timeout=self._runtime.settings.cluster.deadline_seconds)
                if not asking.done():
                    await asyncio.wait(
                        [asking, self._start_probe(caller)], return_when=asyncio.FIRST_COMPLETED
                    )
            return asking.result() if asking.done() else pb.LookupResponse()
        except InvalidRequest:  # The upstream will put it in its own words.
            return pb.LookupResponse()
        except Exception as error:
            self._service.note_failure(error)
            return pb.LookupResponse()
        finally:
            asking.cancel()

    def _start_probe(self, caller: Caller) -> "asyncio.Task[None]":
        async def probe() -> None:
            self._is_stalled = await self._service.ask("lookup", _PROBE, caller) is None

        if self._probe is None or self._probe.done():
            self._probe = self._runtime.spawn(probe())
        return self._probe

    def _record(self, turn: Turn, hit: pb.StoredAnswer) -> None:
        self._outbox.add(
            UsageRecord(
                request_id=turn.id,
                tenant=turn.tenant,
                generation=turn.request.caller.generation,
                started_at=turn.started_at,
                upstream=turn.target.host.name,
                model=turn.model,
                session=turn.session,
                status=200,
                usage=hit.usage,
                first_token_seconds=time.monotonic() - turn.arrived,
                layer=LAYER_SEMANTIC if hit.by_meaning else LAYER_RESULT,
                missed_layers=[LAYER_RESULT] if hit.by_meaning else [],
                via_relay=turn.target.is_relay,
                cached_without_us=is_cached_without_us(turn),
            )
        )
        layer = "semantic" if hit.by_meaning else "result"
        where = f"{one_line(turn.model)} on {turn.target.host.name}"
        log.info("HIT 100%% (%s cache) no provider call [%s]", layer, where)


class _Offer:
    """Collects one reply while keeping its lease alive. Ends, exactly once, in a Store or a Release."""

    def __init__(self, runtime: Runtime, service: Peer, turn: Turn, miss: pb.LookupResponse) -> None:
        self._runtime, self._service, self._turn, self._miss = runtime, service, turn, miss
        self._data, self._is_stream = bytearray(), False
        self._room = _STREAM_OVERHEAD * runtime.settings.answers.max_answer_bytes
        self._renewing = asyncio.create_task(self._renew())
        self._ending: asyncio.Task[None] | None = None

    async def add(self, part: Response | bytes) -> None:
        if isinstance(part, Response):
            self._is_stream, part = part.body is None, part.body or b""
        if len(self._data) <= self._room:
            self._data += part
        if self._turn.outcome.complete and not self._ending:  # The client may ask again at once.
            await asyncio.wait([self.end()], timeout=self._runtime.settings.cluster.deadline_seconds)

    def end(self) -> "asyncio.Task[None]":
        self._renewing.cancel()
        self._ending = self._ending or self._runtime.spawn(self._store_or_release())
        return self._ending

    async def _renew(self) -> None:
        while self._miss.lease_seconds:
            await asyncio.sleep(self._miss.lease_seconds / 4)
            await self._tell("renew", pb.RenewRequest(ticket=self._miss.ticket))

    async def _store_or_release(self) -> None:
        turn, ticket = self._turn, self._miss.ticket
        if turn.status != 200 or not turn.outcome.complete:
            return await self._tell("release", pb.ReleaseRequest(ticket=ticket))
        reply: bytes | None = bytes(self._data) if len(self._data) <= self._room else None
        if reply and self._is_stream:
            reply = dialects.fold_stream(reply, turn.request.dialect)
        session = turn.request.options.session or turn.session
        offer = pb.StoreRequest(ticket=ticket, reply=reply or b"", usage=turn.outcome.usage, session=session)
        return await self._tell("store", offer)

    async def _tell(self, method: str, request: Message) -> None:
        """Without the request path's short deadline, which a burst of followers could use up."""
        try:
            await self._service.wait_for(method, request, self._turn.request.caller)
        except Exception as error:
            self._service.note_failure(error)


def _served(turn: Turn, hit: pb.StoredAnswer) -> list[Response | bytes]:
    is_chat, reply = turn.request.dialect == DIALECT_CHAT, jsonio.loads(hit.reply)
    if hit.by_meaning:
        _drop_thinking(reply)
    counts = (
        ("prompt_tokens", "completion_tokens", "total_tokens")
        if is_chat
        else ("input_tokens", "output_tokens")
    )
    reply.pop("timings", None)  # llama.cpp's own token counts.
    # Clients take two messages with one id for one message.
    reply |= {"id": ("chatcmpl-" if is_chat else "msg_") + turn.id, "usage": dict.fromkeys(counts, 0)}
    body = jsonio.dumps(reply)
    headers = {
        _HEADER: "semantic-hit" if hit.by_meaning else "result-hit",
        "age": str(int(hit.age_seconds)),
        "x-warmline-request-id": turn.id,
    }
    if not turn.document.get("stream"):
        return [Response(200, headers | {"content-type": "application/json"}, body, Usage())]
    wants_usage = bool(as_object(turn.document.get("stream_options")).get("include_usage"))
    return [
        Response(200, headers | {"content-type": "text/event-stream"}, None, Usage()),
        dialects.as_stream(body, turn.request.dialect, include_usage=wants_usage),
    ]


def _drop_thinking(reply: Json) -> None:
    """It quotes another person's question, and its signature is bound to that."""
    if "content" in reply:
        reply["content"] = [
            each for each in as_objects(reply["content"]) if each["type"] not in THINKING_KINDS
        ]
    for choice in as_objects(reply.get("choices")):
        for field in _CHAT_THINKING:
            as_object(choice.get("message")).pop(field, None)
