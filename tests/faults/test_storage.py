"""Faults that must strike at one exact moment, and so are staged inside the test's own process."""

import asyncio
import threading

import pytest
import sqlalchemy as sa
from prometheus_client import REGISTRY

from tests.router.bodies import messages_body
from tests.support import eventually
from warmline.clock import Clock
from warmline.storage.database import DatabaseDown, metadata
from warmline.storage.erasures import Scope
from warmline.storage.leases import leases
from warmline.storage.records import Records, records_table

pytestmark = pytest.mark.faults

YEAR = 365 * 86_400
TABLE = records_table("crowded")
metadata.remove(TABLE)


class WrongClock(Clock):
    offset = 0

    def shown(self):
        return super().shown() + self.offset


def evicted(table):
    return REGISTRY.get_sample_value("warmline_evicted_records_total", {"table": table}) or 0


async def test_nothing_is_deleted_by_age_while_the_clock_is_far_ahead(start_runtime):
    runtime, sweeps, ticks = await start_runtime(clock := WrongClock()), [], []

    async def note(calls):
        calls.append(clock.offset)

    runtime.sweep_every(0.01, lambda: note(sweeps))
    runtime.every(0.01, lambda: note(ticks))
    clock.offset = YEAR
    await eventually(lambda: len(ticks) > 5)
    clock.offset = 0
    assert set(await eventually(lambda: sweeps)) == {0}


async def test_a_lease_or_an_allowance_from_a_clock_that_was_ahead_binds_nobody(start_gateway):
    clock = WrongClock()
    gateway = await start_gateway(clock=clock, router={"limits": {"*": {"requests_per_minute": 2}}})
    for clock.offset in (YEAR, 0):
        assert await gateway.runtime.leases.claim("job", 60)
        assert (await gateway.post(messages_body())).status_code == 200


async def test_many_tenants_overflow_memory_and_then_the_table_and_both_are_counted(
    start_runtime, database_url
):
    runtime = await start_runtime(database_url=database_url)
    await runtime.database.run(TABLE.create)
    store, before = Records(runtime, TABLE, str, limit=1), (evicted("crowded"), evicted("crowded_in_memory"))
    for tenant in range(105):
        (await store.of(str(tenant))).put(Scope(str(tenant)), "key", "value", 1e12)
        await store.save()
    await store.sweep()
    kept = await runtime.database.run(lambda sql: sql.scalars(sa.select(TABLE.c.tenant)).all())
    assert sorted(map(int, kept)) == list(range(5, 105))
    assert (evicted("crowded") - before[0], evicted("crowded_in_memory") - before[1]) == (5, 104)


async def test_a_long_backlog_is_saved_and_loaded_whole(start_runtime, database_url):
    first, second = [await start_runtime(database_url=database_url) for _ in range(2)]
    await first.database.run(TABLE.create)
    writer, reader = (Records(runtime, TABLE, int, limit=2000) for runtime in (first, second))
    records = await writer.of("ann")
    for number in range(1200):
        records.put(Scope("ann"), str(number), number, 1e12)
    await writer.save()
    assert await reader.erase("ann") == 1200


async def test_a_replica_that_freezes_in_a_transaction_loses_its_locks(start_runtime, postgres, cleanup):
    url, locked, thawed = postgres.new_database(), threading.Event(), threading.Event()
    frozen, other = [await start_runtime(database_url=url) for _ in range(2)]
    cleanup.callback(thawed.set)

    def freeze(connection):
        connection.exec_driver_sql("LOCK TABLE leases")
        locked.set()
        thawed.wait(120)

    transaction = asyncio.create_task(frozen.database.run(freeze))
    await eventually(locked.is_set)
    async with asyncio.timeout(60):
        await other.database.run(lambda connection: connection.execute(leases.delete()))
    thawed.set()
    with pytest.raises(DatabaseDown):
        await transaction
