"""Each tenant's daily allowance for calls that nobody is waiting for. Replicas share it through SQL."""

import sqlalchemy as sa
from cachetools import LRUCache

from warmline.runtime import Runtime
from warmline.storage.database import metadata

_DAY = 86_400
_MOST_TENANTS = 10_000

daily_spending = sa.Table(
    "daily_spending",
    metadata,
    sa.Column("tenant", sa.String, primary_key=True),
    sa.Column("day", sa.Integer, primary_key=True),  # UTC days since 1970.
    sa.Column("usd", sa.Double, nullable=False),
)


class Budget:
    def __init__(self, runtime: Runtime) -> None:
        self._database, self._clock = runtime.database, runtime.clock
        self._limit = runtime.settings.router.daily_budget_usd
        self._refused_on = LRUCache[str, int](_MOST_TENANTS)
        runtime.sweep_every(3600, self._sweep)

    async def reserve(self, tenant: str, usd: float) -> bool:
        """Takes the money before it is spent, so that neither a crash nor a race can overdraw."""
        if usd <= self._limit and await self._add(tenant, usd, daily_spending.c.usd + usd <= self._limit):
            self._refused_on.pop(tenant, None)
            return True
        self._refused_on[tenant] = self._today()
        return False

    def is_spent(self, tenant: str) -> bool:
        """Whether the last reservation that was tried here today was refused."""
        return self._refused_on.get(tenant) == self._today()

    async def settle(self, tenant: str, reserved: float, spent: float) -> None:
        await self._add(tenant, spent - reserved, sa.true())

    async def _add(self, tenant: str, usd: float, condition: sa.ColumnElement[bool]) -> bool:
        add = (
            self._database.insert(daily_spending)
            .values(tenant=tenant, day=self._today(), usd=max(usd, 0))
            .on_conflict_do_update(
                index_elements=["tenant", "day"], set_={"usd": daily_spending.c.usd + usd}, where=condition
            )
            .returning(daily_spending.c.tenant)
        )
        return await self._database.run(lambda connection: connection.scalar(add)) is not None

    async def _sweep(self) -> None:
        past = daily_spending.delete().where(daily_spending.c.day < self._today() - 1)
        await self._database.run(lambda connection: connection.execute(past))

    def _today(self) -> int:
        return int(self._clock.now() // _DAY)
