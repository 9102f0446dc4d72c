"""Summaries at rest: encrypted in SQL, read from memory, and found by the content of a history."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from warmline.errors import NotFound
from warmline.prompt.summary_binding import Binding, History
from warmline.runtime import Runtime
from warmline.storage import notices
from warmline.storage.database import DatabaseDown
from warmline.storage.mirror import Mirror, Shelf, mirror_table

DAY = 86_400

_VERSIONS_KEPT = 4
_summaries, _pauses = mirror_table("summaries"), mirror_table("summary_pauses")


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
        self._summaries = Mirror(
            runtime, _summaries, Summary, limit=limit, anchors_of=lambda summary: map(hash, summary.anchors)
        )
        self._pauses = Mirror(runtime, _pauses, Pause, limit=limit)

    async def shelf(self, tenant: str) -> Shelf[Summary]:
        return await self._summaries.shelf(tenant)

    async def tenants(self) -> Sequence[str]:
        having = sa.select(_summaries.c.tenant).where(_summaries.c.sealed.is_not(None)).distinct()
        return await self._runtime.database.run(lambda sql: sql.scalars(having).all())

    def renew(self, shelf: Shelf[Summary], summary: Summary) -> None:
        """Put off the expiry of a summary and its fallbacks, with at most one write a day."""
        if summary.expires_at < self._runtime.clock.now() + self._lifetime - DAY:
            for earlier in filter(None, map(shelf.get, reversed(summary.earlier))):
                self._put(shelf, earlier)
            self._put(shelf, summary)

    async def add(self, tenant: str, summary: Summary, after: Summary | None) -> Summary:
        """Store the successor of `after`, unless that has been erased or corrected in the meantime."""
        shelf = await self.shelf(tenant)
        if after is not None:
            corrections = (each for _, each in shelf.items() if each.corrected)
            if not shelf.get(after.id) or any(each.earlier[0] == after.id for each in corrections):
                raise Superseded("the summary was changed in the meantime")
            earlier = [after.id, *after.earlier]
            summary = msgspec.structs.replace(summary, earlier=earlier[: _VERSIONS_KEPT - 1])
            for key in earlier[_VERSIONS_KEPT - 1 :]:
                shelf.delete(key)
        serial = max((each.serial for _, each in shelf.items()), default=0) + 1
        stored = self._put(shelf, msgspec.structs.replace(summary, serial=serial))
        await _save_if_possible(self._summaries)
        return stored

    async def erase(self, tenant: str, ids: set[str] | None = None) -> int:
        """These summaries or, without `ids`, all of the tenant's."""
        await self.withdraw((await self.shelf(tenant)).held if ids is None else ids)
        return await self._summaries.erase(tenant, lambda summary: ids is None or summary.id in ids)

    async def withdraw(self, ids: Iterable[str]) -> None:
        """Routers keep copies, to serve while the summarizer is down."""
        if summaries := frozenset(ids):
            await notices.post(self._runtime, notices.Notice(summaries=summaries).seal(self._runtime))

    async def erase_pause(self, tenant: str, session: str) -> None:
        await self._pauses.erase(tenant, lambda pause: session in ("", pause.session))

    async def pause_of(self, tenant: str, session: str) -> Pause | None:
        return (await self._pauses.shelf(tenant)).get(self.name_of(tenant, session))

    async def pause(self, tenant: str, pause: Pause) -> None:
        shelf = await self._pauses.shelf(tenant)
        shelf.put(self.name_of(tenant, pause.session), pause, pause.until + DAY)
        await _save_if_possible(self._pauses)

    def name_of(self, tenant: str, session: str) -> str:
        """A session's name may be a user's own words, so SQL sees only its hash."""
        return self._runtime.vault.digest("summary session", f"{tenant}\n{session}").hex()[:32]

    def _put(self, shelf: Shelf[Summary], summary: Summary) -> Summary:
        summary = msgspec.structs.replace(summary, expires_at=self._runtime.clock.now() + self._lifetime)
        shelf.put(summary.id, summary, summary.expires_at)
        return summary


def bound_to(history: History, shelf: Shelf[Summary], named: str) -> Bound | None:
    """The newest summary that holds for this history."""
    keys = {key for keys in filter(None, map(shelf.find, map(hash, history.digests))) for key in keys}
    for summary in newest_first(list(filter(None, map(shelf.get, keys)))):
        if (replaced := history.replaced_by(summary.binding, named)) is not None:
            return Bound(summary, replaced)
    return None


def of_session(shelf: Shelf[Summary], name: str) -> list[Summary]:
    """The summaries of a session, named by itself or by one of them, newest first."""
    session = known.session if (known := shelf.get(name)) else name
    everything = [summary for _, summary in shelf.items()]
    # A conversation that is recognised by its content can come back under a new name.
    ids = {key for each in everything if each.session == session for key in (each.id, *each.earlier)}
    return newest_first([each for each in everything if not ids.isdisjoint((each.id, *each.earlier))])


def newest_first(summaries: list[Summary]) -> list[Summary]:
    return sorted(summaries, key=lambda summary: summary.serial, reverse=True)


async def _save_if_possible(mirror: Mirror[Summary] | Mirror[Pause]) -> None:
    with contextlib.suppress(DatabaseDown):  # The mirror serves from memory, and saves it later.
        await mirror.save()
