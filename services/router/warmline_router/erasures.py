"""Has every router let go of a tenant, a session or a summary that is being erased."""

import asyncio
import time
from collections.abc import Callable, Container
from contextlib import suppress

import sqlalchemy as sa

from warmline.bounds import CountedCache
from warmline.runtime import Runtime
from warmline.storage.database import DatabaseDown
from warmline.storage.erasures import Notice, erasure_notices, post
from warmline_router.turn import LONGEST_TURN_SECONDS, Turn

_LISTEN_SECONDS = 1.0
_SETTLE_SECONDS = 2.5  # For other processes to hear of it, and to save what they had yet to.
_NOTICE_SECONDS = 600
_MOST_RECENT = 10_000


class Erasures:
    def __init__(
        self, runtime: Runtime, let_go: Callable[[str, str], int], withdraw: Callable[[Container[str]], None]
    ) -> None:
        """`let_go` drops what is held here of a tenant and session, and counts it; `withdraw`, summaries."""
        self._runtime, self._database = runtime, runtime.database
        self._let_go, self._withdraw = let_go, withdraw
        self._started_at = time.time()
        self._heard: set[bytes] = set()
        self._erased_at = CountedCache[tuple[str, str], float](
            "recent_erasures", _MOST_RECENT, LONGEST_TURN_SECONDS
        )
        self._withdrawn_at = CountedCache[str, float](
            "withdrawn_summaries", _MOST_RECENT, LONGEST_TURN_SECONDS
        )
        runtime.every(_LISTEN_SECONDS, self.listen)
        runtime.sweep_every(_NOTICE_SECONDS, self._sweep)

    async def begin(self, tenant: str, session: str, *, among_others: bool) -> int:
        """Once this returns, no router stores any more of them, so what is in SQL can go."""
        dropped = self._apply(tenant, session)
        if among_others:
            sealed = Notice(tenant, session).seal(self._runtime)
            self._heard.add(sealed)
            await post(self._runtime, sealed)
            await asyncio.sleep(_SETTLE_SECONDS)
        return dropped

    async def finish(self) -> None:
        """SQLite's log still holds the deleted rows."""
        if not self._database.is_postgres:
            await self._database.run(lambda sql: sql.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all())

    def overtook(self, turn: Turn) -> bool:
        """Whether the turn was erased while it was being answered."""
        keys = ((turn.tenant, ""), (turn.tenant, turn.session))
        return any(key in self._erased_at and self._erased_at[key] >= turn.arrived for key in keys)

    def withdrew_summary_of(self, turn: Turn) -> bool:
        """Another summarizer may serve it for a moment more. Later than that, an undo has brought it back."""
        withdrawn_at = self._withdrawn_at.get(turn.context.context.summary.id)
        return withdrawn_at is not None and turn.arrived < withdrawn_at + _SETTLE_SECONDS

    async def listen(self) -> None:
        recent = sa.select(erasure_notices.c.sealed).where(erasure_notices.c.posted_at > self._started_at)
        with suppress(DatabaseDown):
            notices = await self._database.run(lambda connection: set(connection.scalars(recent)))
            for sealed in notices - self._heard:
                self._heard.add(sealed)
                if (notice := Notice.open(self._runtime, sealed)).summaries:
                    self._withdrawn_at.update(dict.fromkeys(notice.summaries, time.monotonic()))
                    self._withdraw(notice.summaries)
                else:
                    self._apply(notice.tenant, notice.session)

    def _apply(self, tenant: str, session: str) -> int:
        self._erased_at[tenant, session] = time.monotonic()
        return self._let_go(tenant, session)

    async def _sweep(self) -> None:
        old = erasure_notices.delete().where(erasure_notices.c.posted_at < time.time() - _NOTICE_SECONDS)

        def sweep(connection: sa.Connection) -> set[bytes]:
            connection.execute(old)
            return set(connection.scalars(sa.select(erasure_notices.c.sealed)))

        earlier = set(self._heard)
        self._heard.difference_update(earlier - await self._database.run(sweep))
