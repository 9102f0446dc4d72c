"""Leases: one replica at a time does a named job, and a dead holder's turn runs out."""

import secrets

import sqlalchemy as sa

from warmline.clock import Clock
from warmline.storage.database import Database, metadata

_LONGEST_SECONDS = 86_400

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("holder", sa.String, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)


def _is_void(now: float) -> sa.ColumnElement[bool]:
    """Run out, or taken by a clock that was far ahead."""
    return (leases.c.expires_at <= now) | (leases.c.expires_at > now + _LONGEST_SECONDS)


class Leases:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    async def claim(self, name: str, seconds: float, holder: str | None = None) -> str | None:
        """Return the holder's token, or `None` if the lease is taken. Pass the token again to renew."""
        holder, now = holder or secrets.token_hex(8), self._clock.now()
        terms = {"holder": holder, "expires_at": now + seconds}
        take = (
            self._database.insert(leases)
            .values(name=name, **terms)
            .on_conflict_do_update(
                index_elements=["name"],
                set_=terms,
                where=_is_void(now) | (leases.c.holder == holder),
            )
            .returning(leases.c.holder)
        )
        return (
            holder if await self._database.run_patiently(lambda connection: connection.scalar(take)) else None
        )

    async def release(self, name: str, holder: str) -> None:
        mine = (leases.c.name == name) & (leases.c.holder == holder)
        await self._database.run(lambda connection: connection.execute(leases.delete().where(mine)))

    async def sweep(self) -> None:
        expired = leases.delete().where(_is_void(self._clock.now()))
        await self._database.run(lambda connection: connection.execute(expired))
