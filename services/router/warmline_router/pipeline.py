"""A request's whole path, for HTTP and gRPC alike.

read ─▶ BP2 and BP3 ─▶ stored answer? ─▶ lay out ─▶ send ─▶ relay ─▶ observe, record, plan pings and summaries
                                            ▲         │
                                            └ refused ┘
"""

import asyncio
import time

from warmline import dialects
from warmline.errors import Unavailable
from warmline.runtime import Runtime
from warmline.upstreams.client import Reply
from warmline.upstreams.hosts import Hosts
from warmline.v1.assembler_pb2 import ObserveResponse
from warmline_router import outgoing, unaided
from warmline_router.admission import Admission
from warmline_router.background.upkeep import Upkeep
from warmline_router.context.summaries import Summaries
from warmline_router.messages import Parts, Request, Response
from warmline_router.peers import Peers
from warmline_router.reporting import accounting
from warmline_router.reporting.metrics import HEALED, REQUESTS
from warmline_router.reporting.outbox import Outbox
from warmline_router.reporting.server_metrics import ServerMetrics
from warmline_router.routing import fallback, healing
from warmline_router.routing.host_health import HostHealth
from warmline_router.routing.pools import Pools
from warmline_router.sending.fan_out import FanOut
from warmline_router.stored_answers import StoredAnswers
from warmline_router.turn import Turn, read


class Pipeline:
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime, self._settings, self._peers = runtime, runtime.settings, peers
        self._fan_out = FanOut(runtime.settings.router.fan_out_seconds)
        self.hosts = Hosts(runtime.settings)
        self.health = HostHealth(runtime)
        self.pools, self.admission = Pools(runtime), Admission(runtime)
        self.server_metrics = ServerMetrics(runtime.provider, self.hosts)
        self.outbox = Outbox(runtime, peers.stats)
        self._stored = StoredAnswers(runtime, peers.answers, self.outbox)
        self.upkeep = Upkeep(runtime, peers, self.outbox, self.admission)
        self.summaries = Summaries(runtime, peers, self.outbox, self.upkeep)

    async def answer(self, request: Request) -> Parts:
        turn = await self.begin(request)
        usual = self._stored.around(turn, self._fetch(turn))
        return fallback.around(turn, usual, self._settings.router.fallback_models, self.answer)

    async def _fetch(self, turn: Turn) -> Parts:
        request = turn.request
        try:
            reply = await self._send_until_accepted(turn)
            if await self.summaries.make_room(turn, reply):
                turn.step, turn.refusals, turn.status = await self.health.first_step(turn), 0, 0
                reply = await self._send_until_accepted(turn)
            if not _is_stream(turn, reply):
                yield await self._whole(turn, reply)
                return
            reader = dialects.open_stream(
                turn.route.dialect,
                request.dialect,
                client_wants_usage=turn.client_wants_usage,
                style=turn.gist.call_style,
            )
            turn.outcome = outcome = reader.outcome
            try:
                async with reply as chunks:
                    yield (response := outgoing.response(turn, reply, None))
                    async for chunk in chunks:
                        if not turn.first_byte_seconds:
                            turn.first_byte_seconds = time.monotonic() - turn.arrived
                        chunk = reader.feed(chunk)
                        if outcome.complete:
                            await self._before_last_bytes(turn)
                        if chunk:
                            yield chunk
                ending = reader.finish()
            except Unavailable as error:  # Too late to retry, or to change the status.
                ending = b"" if outcome.complete else dialects.error_event(request.dialect, str(error))
            response.usage = outcome.usage
            await self._before_last_bytes(turn)
            if ending:
                yield ending
        finally:
            self.pools.release(turn)
            self._conclude_once(turn)

    async def begin(self, request: Request, *, dry_run: bool = False) -> Turn:
        turn = read(request, self.hosts, self._runtime.clock.now(), observe=self._settings.observe)
        turn.step = await self.health.first_step(turn)
        if turn.prompt and not turn.untouched and not turn.step.own:
            await self.summaries.add_context(turn, turn.prompt, dry_run)
        return turn

    async def lay_out(self, turn: Turn, *, dry_run: bool = False) -> None:
        """Decides what is sent, and where. Without the assembler, that is the request as it came."""
        if turn.prompt and not turn.step.own:
            question, size = outgoing.assemble_request(turn, turn.prompt, dry_run), len(turn.request.body)
            turn.layout = await self._peers.assembler.ask(
                "assemble", question, turn.request.caller, size=size
            )
        turn.target = await self.pools.choose(turn)
        turn.sent, turn.sent_headers = outgoing.upstream_call(turn)
        if turn.route.cache_salt and not (turn.layout or turn.untouched or turn.step.own):
            turn.sent = unaided.salted(turn.sent, turn.tenant, self._runtime.vault)

    async def _send_until_accepted(self, turn: Turn) -> Reply:
        while True:
            await self.lay_out(turn)
            turn.shed()
            self.pools.occupy(turn)
            async with self._fan_out.in_order(turn):
                reply = await self.pools.send(turn)
            turn.status = reply.status
            self.admission.note_status(turn.tenant, reply.status)
            if reply.status not in healing.REFUSALS or turn.untouched:
                return reply
            step = healing.next_step(turn.step, turn.sent_layout, turn.is_edited, await reply.read())
            if step is None:
                return reply
            turn.step, turn.refusals, turn.status = step, turn.refusals + 1, 0

    async def _whole(self, turn: Turn, reply: Reply) -> Response:
        body = await reply.read()
        turn.first_byte_seconds = time.monotonic() - turn.arrived
        if reply.status < 300:
            body, turn.outcome = dialects.read_reply(
                body, turn.route.dialect, turn.request.dialect, turn.gist.call_style
            )
        elif turn.awaits_summary:
            return self.summaries.retry_later(turn)
        elif turn.is_translated:
            body = dialects.translate_error(body, reply.status)
        await self._before_last_bytes(turn)
        return outgoing.response(turn, reply, body)

    async def _before_last_bytes(self, turn: Turn) -> None:
        """The client may send its next turn at once, and that may depend on this one's signature."""
        if turn.layout and turn.layout.needs_signature:
            await asyncio.shield(self._conclude_once(turn))

    def _conclude_once(self, turn: Turn) -> "asyncio.Task[None]":
        turn.concluding = turn.concluding or self._runtime.spawn(self._conclude(turn))
        return turn.concluding

    async def _conclude(self, turn: Turn) -> None:
        """Runs for every turn: answered, failed or cancelled."""
        if turn.target.self_hosted:
            self.server_metrics.servers.add(turn.target.host)
        observed = await self._observe(turn)
        record = accounting.usage_record(turn, observed)
        self.outbox.add(record)
        accounting.log_line(turn, record)
        REQUESTS.labels(turn.status).inc()
        if turn.status == 200 and not turn.untouched:
            if turn.refusals:
                HEALED.labels(turn.step).inc()
            parts = (turn.session, turn.context.context.summary.id)
            if turn.sent_layout and not self._runtime.erasures.is_erased(turn.request.caller, *parts):
                self.summaries.remember(turn)
                self.upkeep.follow(turn, turn.sent_layout, observed)
            await self.health.learn(turn, observed.verdict)

    async def _observe(self, turn: Turn) -> ObserveResponse:
        observed = None
        if turn.layout:
            observation = accounting.observation(turn, turn.layout)
            observed = await self._peers.assembler.ask("observe", observation, turn.request.caller)
        return observed or ObserveResponse()


def _is_stream(turn: Turn, reply: Reply) -> bool:
    kind = reply.headers.get("content-type", "")  # Some relays label their streams as plain text.
    return reply.status == 200 and ("event-stream" in kind or (turn.gist.is_streamed and "json" not in kind))
