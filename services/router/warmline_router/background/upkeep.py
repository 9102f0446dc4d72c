"""What the router does between a conversation's turns: summaries, and pings that keep its cache warm."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from warmline.auth import Caller
from warmline.dialects import read_reply
from warmline.models.prices import believable
from warmline.models.profiles import profile_for
from warmline.prompt.blocks import Prompt
from warmline.runtime import Runtime
from warmline.storage.budget import Budget
from warmline.v1.assembler_pb2 import (
    AssembleResponse,
    ObserveResponse,
    ReviewPrefixRequest,
    ReviewPrefixResponse,
    WarmPrefix,
)
from warmline.v1.common_pb2 import PURPOSE_PING, Usage
from warmline.v1.stats_pb2 import UsageRecord
from warmline.v1.summarizer_pb2 import CompressRequest, CompressResponse
from warmline_router.admission import Admission
from warmline_router.background.held import Held, HeldRequests
from warmline_router.background.pings import has_hit, ping_bodies
from warmline_router.peers import Peers
from warmline_router.reporting.accounting import headline, own_call
from warmline_router.reporting.metrics import OVERFLOW, PINGS
from warmline_router.reporting.outbox import Outbox
from warmline_router.routing.healing import REFUSALS
from warmline_router.sending.headers import for_services
from warmline_router.turn import Turn

log = logging.getLogger(__name__)

_LEAD_SECONDS = 20
_PING_TIMEOUT_SECONDS = 60
_MOST_SUMMARIES = 64  # In flight; each holds two request bodies.


class Upkeep:
    def __init__(self, runtime: Runtime, peers: Peers, outbox: Outbox, admission: Admission) -> None:
        self._runtime, self._clock, self._peers, self._outbox = runtime, runtime.clock, peers, outbox
        self._budget, self._admission = Budget(runtime), admission
        self._held = HeldRequests(runtime.settings.router.held_megabytes)
        self._summaries: dict[asyncio.Task[object], tuple[Caller, str]] = {}  # With their caller and session.
        runtime.closing.callback(self._held.drop_all, lambda _: True)
        runtime.erasures.subscribe(self._drop_erased)

    def follow(self, turn: Turn, layout: AssembleResponse, observed: ObserveResponse) -> None:
        """Plans what comes after a turn that was answered with this layout."""
        context, ratio = turn.context, believable(observed.token_ratio)
        is_due = context.HasField("now_from_ratio") and ratio >= context.now_from_ratio
        is_due |= turn.session in context.asking_sessions
        when_idle = not is_due and context.HasField("idle_from_ratio") and ratio >= context.idle_from_ratio
        for prefix in observed.prefixes:
            summary = (
                compress_request(turn, observed.token_ratio) if when_idle and not prefix.shared else None
            )
            if summary or prefix.worth_ping:
                asked = turn.gist.body if summary else b""
                call = (turn.model, turn.route, turn.target, turn.sent_headers, turn.sent)
                applied = turn.context.context.summary.id
                self._hold(Held(turn.request.caller, turn.session, *call, applied, prefix, summary, asked))
            else:
                self._held.drop(turn.tenant, prefix.id)
        if is_due and self._admission.admits_background(turn.tenant):
            summary = compress_request(turn, observed.token_ratio)
            summary.body, summary.sent_body = turn.gist.body, turn.sent
            self._runtime.spawn(self.compress(summary, turn.request.caller, turn.target.is_relay))

    def _drop_erased(self) -> None:
        is_erased = self._runtime.erasures.is_erased
        for job, (caller, session) in self._summaries.items():
            if is_erased(caller, session):
                job.cancel()
        self._held.drop_all(lambda held: is_erased(held.caller, held.session, held.summary_id))

    async def compress(self, request: CompressRequest, caller: Caller, via_relay: bool) -> CompressResponse:
        """Never raises: a lost job starts again on the next turn."""
        if self._runtime.erasures.is_erased(caller, request.session):
            return CompressResponse(reason="the conversation was erased")
        if len(self._summaries) >= _MOST_SUMMARIES:
            OVERFLOW.labels("summaries").inc()
            return CompressResponse(reason="too many summaries are being written", running=True)
        job, started_at = asyncio.current_task(), self._clock.now()
        assert job is not None
        self._summaries[job] = caller, request.session
        as_router = replace(caller, provider_key="", is_service=True)
        try:
            response: CompressResponse = await self._peers.summarizer.wait_for("compress", request, as_router)
        except Exception as error:
            self._peers.summarizer.note_failure(error)
            return CompressResponse(reason="the summarizer failed")
        finally:
            del self._summaries[job]
        for call in response.calls:
            record = own_call(call, caller.tenant, started_at)
            record.session, record.generation = request.session, caller.generation
            record.via_relay = via_relay and call.upstream == request.route.upstream
            self._outbox.add(record)
        if response.compressed:  # The next turn starts from the summary, so the old prefix is of no more use.
            theirs = (caller.tenant, request.session, False)
            self._held.drop_all(lambda held: (held.caller.tenant, held.session, held.prefix.shared) == theirs)
        return response

    def _hold(self, held: Held) -> None:
        self._held.add(held)
        if held in self._held:
            due = held.prefix.expires_at - _LEAD_SECONDS
            held.timer = self._clock.call_at(due, lambda: self._runtime.spawn(self._wake(held)))

    async def _wake(self, held: Held) -> None:
        renewed = None
        try:
            renewed = await self._tend(held)
        finally:
            if held in self._held:  # Unless a newer turn has replaced it meanwhile.
                self._held.drop(held.caller.tenant, held.prefix.id)
                if renewed and renewed.worth_ping and renewed.expires_at > held.prefix.expires_at:
                    held.prefix = renewed
                    self._hold(held)

    async def _tend(self, held: Held) -> WarmPrefix | None:
        """Returns the prefix if a ping has renewed it."""
        if not self._admission.admits_background(held.caller.tenant):
            return None
        if (prefix := await self._review(held)) is None:
            return None
        if summary := held.summary:
            summary.body, summary.sent_body, summary.return_chance = (
                held.asked,
                held.sent,
                prefix.return_chance,
            )
            held.summary, held.asked = None, b""
            await self.compress(summary, held.caller, held.target.is_relay)
        pinged_at = self._clock.now()
        if (
            held in self._held
            and prefix.worth_ping
            and pinged_at < prefix.expires_at
            and await self._ping(held)
        ):
            return await self._review(held, pinged_at)
        return None

    async def _review(self, held: Held, pinged_at: float = 0) -> WarmPrefix | None:
        request = ReviewPrefixRequest(
            prefix=held.prefix, route=held.route, model=held.model, pinged_at=pinged_at
        )
        review: ReviewPrefixResponse | None = await self._peers.assembler.ask(
            "review_prefix", request, held.caller
        )
        return review.prefix if review and review.HasField("prefix") else None

    async def _ping(self, held: Held) -> bool:
        sent = Prompt.parse(held.sent, held.route.dialect)
        bodies = ping_bodies(sent, held.prefix.blocks, profile_for(held.model))
        likely = self._cost(held, [Usage(read_tokens=held.prefix.tokens)])
        if not bodies or not await self._budget.reserve(held.caller.tenant, likely):
            PINGS.labels("over_budget" if bodies else "impossible").inc()
            return False
        record = await self._send_ping(held, bodies)
        self._outbox.add(record)
        is_hit = has_hit(record.usage, held.prefix.tokens)
        PINGS.labels("hit" if is_hit else "miss").inc()
        log.info("Keep-warm ping to %s, status %d: %s", record.upstream, record.status, headline(record))
        await self._budget.settle(held.caller.tenant, likely, self._cost(held, [record.usage]))
        return is_hit

    async def _send_ping(self, held: Held, bodies: Sequence[bytes]) -> UsageRecord:
        route, started_at = held.target.route, self._clock.now()
        headers = held.headers | {"accept": "application/json"}
        headers.pop("idempotency-key", None)  # It would fetch the first reply again, and renew nothing.
        for body in bodies:
            reply = await self._runtime.provider.send(route.url, headers, body, timeout=_PING_TIMEOUT_SECONDS)
            _, outcome = read_reply(await reply.read(), route.dialect, route.dialect)
            if reply.status not in REFUSALS:
                break
        return UsageRecord(
            request_id=os.urandom(12).hex(),
            tenant=held.caller.tenant,
            generation=held.caller.generation,
            started_at=started_at,
            upstream=route.upstream,
            model=held.model,
            session="" if held.prefix.shared else held.session,
            purpose=PURPOSE_PING,
            status=reply.status,
            usage=outcome.usage,
            via_relay=held.target.is_relay,
        )

    def _cost(self, held: Held, usages: Sequence[Usage]) -> float:
        rates = self._runtime.prices.rates_or_typical(held.model, held.target.host.name, self._clock.now())
        return sum(usage.cost_usd or rates.cost(usage) for usage in usages)


def compress_request(turn: Turn, token_ratio: float) -> CompressRequest:
    """Without its two bodies, which a held request would otherwise hold twice."""
    assert turn.layout is not None
    request = CompressRequest(
        route=turn.target.route,
        options=turn.request.options,
        provider_headers=turn.sent_headers,
        session=turn.session,
        lasting_blocks=turn.layout.lasting_blocks,
        lasting_messages=turn.layout.lasting_messages,
        token_ratio=token_ratio,
        turns_watched=turn.layout.turns_watched,
        headers=for_services(turn.headers),
        history_shifts=turn.layout.history_shifts,
    )
    request.route.max_ttl = turn.step.max_ttl
    return request
