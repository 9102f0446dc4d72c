"""What each upstream has shown that it cannot do, by tenant and model. Every finding expires."""

import logging
from datetime import timedelta

import msgspec
import sqlalchemy as sa
from cachetools import LRUCache, TTLCache

from warmline.models.prices import prompt_tokens
from warmline.models.profiles import profile_for
from warmline.runtime import Runtime
from warmline.storage.records import Records, TenantRecords, records_table
from warmline.v1 import common_pb2 as common
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline.v1.common_pb2 import TTL_1H, TTL_5M, TTL_NONE, Ttl, Usage, Verdict
from warmline_router.routing.healing import Step
from warmline_router.turn import Turn

log = logging.getLogger(__name__)
host_health = records_table("host_health")

_WEEK, _HOUR = timedelta(weeks=1), timedelta(hours=1)
_TOO_FAR_AHEAD = 2 * _WEEK.total_seconds()  # Such a finding was dated by a wrong clock.
_STRIKES = 3
_NEVER_READ = (common.VERDICT_ROUTING_DRIFT, common.VERDICT_MARKERS_IGNORED)


class Finding(msgspec.Struct, frozen=True):
    upstream: str
    model: str
    reason: str
    until: float
    max_ttl: int
    leave_alone: bool = False


class HostHealth:
    def __init__(self, runtime: Runtime) -> None:
        self.findings = Records(runtime, host_health, Finding, limit=2000)
        self._clock, self._database = runtime.clock, runtime.database
        self._fresh: TTLCache[str, TenantRecords[Finding]] = TTLCache(
            1024, 1.0
        )  # Spares replicas a query a request.
        self._strikes: LRUCache[tuple[str, ...], int] = LRUCache(10_000)
        self._warned: LRUCache[tuple[str, ...], bool] = LRUCache(10_000)

    async def first_step(self, turn: Turn) -> Step:
        finding = (await self._records(turn.tenant)).get(_key(turn))
        if finding is None or finding.until > self._clock.now() + _TOO_FAR_AHEAD:
            return Step(turn.route.max_ttl)
        return Step(min(turn.route.max_ttl, Ttl.ValueType(finding.max_ttl)), own=finding.leave_alone)

    async def everything(self) -> list[tuple[str, Finding]]:
        """Every tenant's findings."""
        owners = sa.select(host_health.c.tenant).distinct().order_by(host_health.c.tenant)
        tenants = await self._database.run(lambda connection: connection.scalars(owners).all())
        stores = [await self.findings.of(tenant) for tenant in tenants]
        return [(records.tenant, finding) for records in stores for _, finding in records.items()]

    async def learn(self, turn: Turn, verdict: Verdict.ValueType) -> None:
        """From a turn that the upstream accepted."""
        usage, layout = turn.outcome.usage, turn.sent_layout
        if turn.refusals:
            await self._learn_from_refusals(turn)
        elif self._strikes:
            self._strike(turn, "edits", False)
        if layout is None or not turn.outcome.complete:
            return
        if layout.added_ttl == TTL_1H and _was_shortened(layout, usage):
            await self._remember(turn, "keeps 1h entries for only 5m", TTL_5M, _WEEK)
        is_telling = verdict in _NEVER_READ or usage.read_tokens
        if layout.added_ttl > TTL_NONE and is_telling and self._strike(turn, "reads", verdict in _NEVER_READ):
            await self._remember(turn, "does not read what it is asked to cache", TTL_NONE, _HOUR)
        if turn.route.mode == common.MODE_OAI_PASSTHROUGH and turn.target.is_claude:
            is_cacheable = prompt_tokens(usage) >= profile_for(turn.model).min_tokens
            if is_cacheable and self._strike(turn, "mode", not usage.read_tokens):
                advice = "Claude needs markers: try --mode anthropic-bp, or --mode or-blocks"
                self._warn_once(turn, f"has read nothing for three turns in oai-passthrough. {advice}")

    async def _learn_from_refusals(self, turn: Turn) -> None:
        step = turn.step
        if step.own:
            if not step.unbind and self._strike(turn, "edits", True):
                await self._remember(turn, "refuses edited requests", TTL_NONE, _HOUR, leave_alone=True)
        elif step.max_ttl < (await self.first_step(turn)).max_ttl:
            reason = "refuses 1h markers" if step.max_ttl == TTL_5M else "refuses markers"
            await self._remember(turn, reason, step.max_ttl, _WEEK)

    async def _remember(
        self, turn: Turn, reason: str, max_ttl: Ttl.ValueType, span: timedelta, *, leave_alone: bool = False
    ) -> None:
        until = self._clock.now() + span.total_seconds()
        finding = Finding(turn.route.upstream, turn.model, reason, until, max_ttl, leave_alone)
        (await self._records(turn.tenant)).put(turn.request.caller, _key(turn), finding, until)
        change = "marks for 5m" if max_ttl == TTL_5M else "adds no markers"
        wait = "a week" if span == _WEEK else "an hour"
        self._warn_once(
            turn, f"{reason}. Warmline {change} there, and tries again in {wait}: see `warmline hosts`"
        )

    def _strike(self, turn: Turn, fault: str, is_seen: bool) -> bool:
        """Whether the fault has now been seen several times in a row."""
        key = (turn.tenant, _key(turn), fault)
        count = self._strikes.pop(key, 0) + 1
        if is_seen and count < _STRIKES:
            self._strikes[key] = count
        return is_seen and count >= _STRIKES

    def _warn_once(self, turn: Turn, problem: str) -> None:
        if (key := (turn.tenant, _key(turn), problem)) not in self._warned:
            self._warned[key] = True
            log.warning("%r on %s %s", turn.model, turn.route.upstream, problem)

    async def _records(self, tenant: str) -> TenantRecords[Finding]:
        if (records := self._fresh.get(tenant)) is None:
            records = self._fresh[tenant] = await self.findings.of(tenant)
        return records


def _key(turn: Turn) -> str:
    return f"{turn.route.upstream} {turn.model!r}"


def _was_shortened(layout: AssembleResponse, usage: Usage) -> bool:
    """With mixed lifetimes, 5m writes alone may only mean that the 1h part was already cached."""
    expected = layout.expected
    must_write_1h = expected.write_1h_tokens > 0 and not (expected.write_5m_tokens and usage.read_tokens)
    return must_write_1h and usage.ttl_reported and usage.write_5m_tokens > 0 and not usage.write_1h_tokens
