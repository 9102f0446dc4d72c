"""Summaries at rest: encrypted in SQL, read from memory, and found by the content of a history."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from warmline.errors import NotFound
from warmline.prompt.summary_binding import Binding, History
from warmline.runtime import Runtime
from warmline.storage import erasures
from warmline.storage.database import DatabaseDown
from warmline.storage.records import Records, TenantRecords, records_table

DAY = 86_400

_VERSIONS_KEPT = 4
_summaries, _pauses = records_table("summaries"), records_table("summary_pauses")


class Superseded(NotFound):
    pass


class Summary(msgspec.Struct, frozen=True, gc=False):
    id: str
    session: str
    text: str
    binding: Binding
    anchors: list[bytes]  # Digests of telling blocks, by which it is looked up.
    created_at: float
    earlier: list[str] = []  # The summaries that it folds in or corrects, newest first.
    serial: int = 0  # Its place among the tenant's summaries.
    rewrites: int = 0  # How many summaries in a row, before this one, were voided by a changed history.
    corrected: bool = False
    expires_at: float = 0.0


class Bound(NamedTuple):
    summary: Summary
    replaced: list[int]


class Pause(msgspec.Struct, frozen=True):
    """A session gets no summary `until` then, after `failures` in a row or at its user's wish."""

    session: str
    until: float
    failures: int = 0


class Store:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        limit = runtime.settings.summaries.most_per_tenant
        self._lifetime = runtime.settings.summaries.expiry_days * DAY
        self._summaries = Records(
            runtime, _summaries, Summary, limit=limit, anchors_of=lambda summary: map(hash, summary.anchors)
        )
        self._pauses = Records(runtime, _pauses, Pause, limit=limit)

    async def of(self, tenant: str) -> TenantRecords[Summary]:
        return await self._summaries.of(tenant)

    async def tenants(self) -> Sequence[str]:
        having = sa.select(_summaries.c.tenant).where(_summaries.c.sealed.is_not(None)).distinct()
        return await self._runtime.database.run(lambda sql: sql.scalars(having).all())

    def renew(self, records: TenantRecords[Summary], summary: Summary) -> None:
        """Put off the expiry of a summary and its fallbacks, with at most one write a day."""
        if summary.expires_at < self._runtime.clock.now() + self._lifetime - DAY:
            for earlier in filter(None, map(records.get, reversed(summary.earlier))):
                self._put(records, earlier)
            self._put(records, summary)

    async def add(self, tenant: str, summary: Summary, after: Summary | None) -> Summary:
        """Store the successor of `after`, unless that has been erased or corrected in the meantime."""
        records = await self.of(tenant)
        if after is not None:
            corrections = (each for _, each in records.items() if each.corrected)
            if not records.get(after.id) or any(each.earlier[0] == after.id for each in corrections):
                raise Superseded("the summary was changed in the meantime")
            earlier = [after.id, *after.earlier]
            summary = msgspec.structs.replace(summary, earlier=earlier[: _VERSIONS_KEPT - 1])
            for key in earlier[_VERSIONS_KEPT - 1 :]:
                records.delete(key)
        serial = max((each.serial for _, each in records.items()), default=0) + 1
        stored = self._put(records, msgspec.structs.replace(summary, serial=serial))
        await _save_if_possible(self._summaries)
        return stored

    async def erase(self, tenant: str, ids: set[str] | None = None) -> int:
        """These summaries or, without `ids`, all of the tenant's."""
        await self.withdraw((await self.of(tenant)).held if ids is None else ids)
        return await self._summaries.erase(tenant, lambda summary: ids is None or summary.id in ids)

    async def withdraw(self, ids: Iterable[str]) -> None:
        """Routers keep copies, to serve while the summarizer is down."""
        if summaries := frozenset(ids):
            await erasures.post(self._runtime, erasures.Notice(summaries=summaries).seal(self._runtime))

    async def erase_pause(self, tenant: str, session: str) -> None:
        await self._pauses.erase(tenant, lambda pause: session in ("", pause.session))

    async def pause_of(self, tenant: str, session: str) -> Pause | None:
        return (await self._pauses.of(tenant)).get(self.name_of(tenant, session))

    async def pause(self, tenant: str, pause: Pause) -> None:
        records = await self._pauses.of(tenant)
        records.put(self.name_of(tenant, pause.session), pause, pause.until + DAY)
        await _save_if_possible(self._pauses)

    def name_of(self, tenant: str, session: str) -> str:
        """A session's name may be a user's own words, so SQL sees only its hash."""
        return self._runtime.vault.digest("summary session", f"{tenant}\n{session}").hex()[:32]

    def _put(self, records: TenantRecords[Summary], summary: Summary) -> Summary:
        summary = msgspec.structs.replace(summary, expires_at=self._runtime.clock.now() + self._lifetime)
        records.put(summary.id, summary, summary.expires_at)
        return summary


def bound_to(history: History, records: TenantRecords[Summary], named: str) -> Bound | None:
    """The newest summary that holds for this history."""
    keys = {key for keys in filter(None, map(records.find, map(hash, history.digests))) for key in keys}
    for summary in newest_first(list(filter(None, map(records.get, keys)))):
        if (replaced := history.replaced_by(summary.binding, named)) is not None:
            return Bound(summary, replaced)
    return None


def of_session(records: TenantRecords[Summary], name: str) -> list[Summary]:
    """The summaries of a session, named by itself or by one of them, newest first."""
    session = known.session if (known := records.get(name)) else name
    everything = [summary for _, summary in records.items()]
    # A conversation that is recognised by its content can come back under a new name.
    ids = {key for each in everything if each.session == session for key in (each.id, *each.earlier)}
    return newest_first([each for each in everything if not ids.isdisjoint((each.id, *each.earlier))])


def newest_first(summaries: list[Summary]) -> list[Summary]:
    return sorted(summaries, key=lambda summary: summary.serial, reverse=True)


async def _save_if_possible(store: Records[Summary] | Records[Pause]) -> None:
    with contextlib.suppress(DatabaseDown):  # It is served from memory, and saved later.
        await store.save()
