"""Tells every router, through SQL, that a tenant or a session is being erased."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import sqlalchemy as sa

from warmline.bounds import CountedCache
from warmline.runtime import Runtime
from warmline.storage.database import DatabaseDown, metadata
from warmline_router.turn import Turn

_LISTEN_SECONDS = 1.0
_SETTLE_SECONDS = 2.5  # For other processes to hear of it, and to save what they had yet to.
_NOTICE_SECONDS = 600
_LONGEST_TURN_SECONDS = 7200

erasure_notices = sa.Table(
    "erasure_notices",
    metadata,
    sa.Column("sealed", sa.LargeBinary, primary_key=True),
    sa.Column("posted_at", sa.Double, nullable=False, index=True),
)


class Erasures:
    def __init__(self, runtime: Runtime, let_go: Callable[[str, str], int]) -> None:
        """`let_go` drops what this process holds of a tenant and session, and counts it."""
        self._database, self._vault, self._let_go = runtime.database, runtime.vault, let_go
        self._started_at = time.time()
        self._heard: set[bytes] = set()
        self._erased_at = CountedCache[tuple[str, str], float](
            "recent_erasures", 10_000, _LONGEST_TURN_SECONDS
        )
        runtime.every(_LISTEN_SECONDS, self._listen)
        runtime.sweep_every(_NOTICE_SECONDS, self._sweep)

    async def begin(self, tenant: str, session: str, *, among_others: bool) -> int:
        """Once this returns, no router stores any more of them, so what is in SQL can go."""
        dropped = self._apply(tenant, session)
        if among_others:
            sealed = self._vault.seal("erasure", msgspec.msgpack.encode((tenant, session)))
            self._heard.add(sealed)
            post = erasure_notices.insert().values(sealed=sealed, posted_at=time.time())
            await self._database.run(lambda connection: connection.execute(post))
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

    def _apply(self, tenant: str, session: str) -> int:
        self._erased_at[tenant, session] = time.monotonic()
        return self._let_go(tenant, session)

    async def _listen(self) -> None:
        recent = sa.select(erasure_notices.c.sealed).where(erasure_notices.c.posted_at > self._started_at)
        with suppress(DatabaseDown):
            notices = await self._database.run(lambda connection: set(connection.scalars(recent)))
            for sealed in notices - self._heard:
                self._heard.add(sealed)
                self._apply(*msgspec.msgpack.decode(self._vault.open("erasure", sealed)))

    async def _sweep(self) -> None:
        old = erasure_notices.delete().where(erasure_notices.c.posted_at < time.time() - _NOTICE_SECONDS)

        def sweep(connection: sa.Connection) -> set[bytes]:
            connection.execute(old)
            return set(connection.scalars(sa.select(erasure_notices.c.sealed)))

        earlier = set(self._heard)
        self._heard.difference_update(earlier - await self._database.run(sweep))
