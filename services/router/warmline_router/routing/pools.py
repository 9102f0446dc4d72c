"""Which member of a pool serves a request, and which takes over.

A self-hosted pool seats each conversation, and a pool of relays or keys each tenant, whose conversations
share a prefix. Load only decides where a new conversation sits. A seat changes only when its member is down
and another has answered, and then stays there, since that is where the cache now is.
"""

import asyncio
import logging
from collections import Counter
from contextlib import suppress

import msgspec

from warmline.auth import CREDENTIAL_HEADERS
from warmline.complaints import Complaints
from warmline.errors import InvalidRequest, Unavailable
from warmline.prompt.blocks import fingerprint
from warmline.runtime import Runtime
from warmline.storage.records import Records, records_table
from warmline.upstreams.client import Reply
from warmline.upstreams.hosts import ENDPOINTS, Target
from warmline_router.reporting.metrics import FAILOVERS
from warmline_router.routing.pool_health import PoolHealth, never_connected
from warmline_router.routing.ranking import first_with_room, ranked
from warmline_router.sending.headers import for_upstream
from warmline_router.turn import Turn

log = logging.getLogger(__name__)
pool_seats = records_table("pool_seats")

_SEAT_SECONDS = 25 * 3600  # After its last renewal. No provider keeps an unused entry for more than a day.
_RENEWAL_SECONDS = 3600


class Seat(msgspec.Struct, frozen=True, gc=False):
    member: str
    session: str
    renewed_at: float


class Pools:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._timeout = runtime, runtime.settings.router.upstream_timeout_seconds
        self._seats = Records(runtime, pool_seats, Seat, limit=15_000, parts_of=lambda seat: [seat.session])
        self._health, self._complaints = PoolHealth(runtime), Complaints()
        self._load: Counter[str] = Counter()
        self._open: dict[str, str] = {}  # From a turn's id to its member.

    async def choose(self, turn: Turn) -> Target:
        if len(turn.pool) == 1:
            return turn.target
        conversation = _conversation(turn)
        seat = (await self._seats.of(turn.tenant)).get(self._key(turn))
        untried = [each for each in turn.pool if each.host.name not in turn.tried]
        members = ranked([*filter(self._health.is_up, untried)] or untried, turn.tenant, conversation)
        if seated := next((each for each in members if seat and each.host.name == seat.member), None):
            return seated
        # Without a seat, one that is under way goes where the hash says: its cache is most likely there.
        is_new = conversation and seat is None and not _is_under_way(turn)
        return first_with_room(members, self._load) if is_new else members[0]

    async def send(self, turn: Turn) -> Reply:
        """Tries another member only if the last cannot have begun any work."""
        if len(turn.pool) == 1:
            return await self._post(turn, turn.target, turn.sent_headers)
        while True:
            turn.tried = (*turn.tried, turn.target.host.name)
            is_last = len(turn.tried) == len(turn.pool)
            try:
                reply = await self._post_to_member(turn)
                if is_last or not self._health.is_out_of_service(turn.target, reply.status):
                    turn.tried = ()
                    return reply
                await reply.close()
            except Unavailable as error:
                if is_last or not never_connected(error):
                    raise
            FAILOVERS.labels(turn.target.host.name).inc()
            turn.target = await self.choose(turn)
            turn.sent_headers = _headers_for(turn, turn.target)

    def occupy(self, turn: Turn) -> None:
        """Counts the turn as load on its member, until `release`."""
        if len(turn.pool) > 1:
            self.release(turn)
            self._open[turn.id] = turn.target.host.name
            self._load[turn.target.host.name] += 1

    def release(self, turn: Turn) -> None:
        if member := self._open.pop(turn.id, None):
            self._load[member] -= 1

    async def forget(self, tenant: str, session: str) -> int:
        return await self._seats.erase(tenant, session)

    async def _post_to_member(self, turn: Turn) -> Reply:
        self.occupy(turn)
        await self._keep_seat(turn, has_answered=False)
        try:
            reply = await self._post(turn, turn.target, turn.sent_headers)
        except Unavailable as error:
            self._health.note_failure(turn.target, error)
            raise
        try:
            await self._health.note_status(turn.target, reply.status)
            if reply.status < 300:
                await self._keep_seat(turn, has_answered=True)
                if turn.request.options.warm and turn.target.self_hosted:
                    others = (each for each in turn.pool if each is not turn.target)
                    await asyncio.gather(*(self._warm(turn, each) for each in others))
        except BaseException:
            await reply.close()
            raise
        return reply

    async def _warm(self, turn: Turn, member: Target) -> None:
        """Conversations that start with this prefix will land on every member."""
        if self._health.is_up(member):
            with suppress(Unavailable):
                await (await self._post(turn, member, _headers_for(turn, member))).read()

    async def _post(self, turn: Turn, member: Target, headers: dict[str, str]) -> Reply:
        url = member.host.url(ENDPOINTS[turn.route.dialect], turn.request.query)
        try:
            return await self._runtime.provider.send(url, headers, turn.sent, timeout=self._timeout)
        except Unavailable as error:
            if self._complaints.is_due(member.host.name):
                log.warning("No answer from %s: %s", member.host.name, error)
            raise

    async def _keep_seat(self, turn: Turn, *, has_answered: bool) -> None:
        """A seat is taken when the call starts, and only an answer moves or renews it."""
        records, key, now = await self._seats.of(turn.tenant), self._key(turn), self._runtime.clock.now()
        taken = Seat(turn.target.host.name, turn.session if turn.pool[0].self_hosted else "", now)
        seat, caller, until = records.get(key), turn.request.caller, now + _SEAT_SECONDS
        if seat is None:
            records.update(caller, key, lambda other: other or taken, until)
        elif has_answered and (seat.member != taken.member or now > seat.renewed_at + _RENEWAL_SECONDS):
            records.put(caller, key, taken, until)

    def _key(self, turn: Turn) -> str:
        return self._runtime.vault.digest("seat", f"{turn.model}\n{_conversation(turn)}")[:16].hex()


def _headers_for(turn: Turn, member: Target) -> dict[str, str]:
    """One member's key must never reach another."""
    keyless = {name: value for name, value in turn.sent_headers.items() if name not in CREDENTIAL_HEADERS}
    return for_upstream(turn.request, keyless, member.host, turn.route.dialect)


def _conversation(turn: Turn) -> str:
    """Empty where the whole tenant stays together. Without the assembler, the first words name it."""
    if not turn.pool[0].self_hosted:
        return ""
    with suppress(InvalidRequest):
        return turn.session or (fingerprint(turn.own.history[:1]).hex() if turn.own else "")
    return ""


def _is_under_way(turn: Turn) -> bool:
    """A greeting before the user's first words does not count."""
    if turn.own is None:
        return "previous_response_id" in turn.document
    return sum(message.get("role") in ("user", "tool") for message in turn.own.messages) > 1
