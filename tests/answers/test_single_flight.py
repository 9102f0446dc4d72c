import asyncio

import sqlalchemy as sa
from prometheus_client import REGISTRY

from tests.answers.client import saying, text_of
from tests.support import START, eventually
from warmline.clock import VirtualClock
from warmline.v1.answers_pb2 import RenewRequest


def waiting():
    return REGISTRY.get_sample_value("warmline_answer_lookups_in_progress")


async def follow(replicas, count):
    """Start lookups, and return them once all have reached their replica."""
    lookups = [asyncio.create_task(replicas[n % len(replicas)].lookup("Why?")) for n in range(count)]
    await eventually(lambda: waiting() == count)
    return lookups


async def next_leader(lookups):
    [done], _ = await asyncio.wait(lookups, return_when=asyncio.FIRST_COMPLETED)
    lookups.remove(done)
    assert done.result().lease_seconds
    return done.result()


async def test_a_thousand_lookups_on_two_replicas_have_one_leader_and_few_queries(
    start_replica, database_url
):
    replicas = [await start_replica(database_url, lease_seconds=600) for _ in range(2)]
    queries = []
    for replica in replicas:
        engine = replica.runtime.database.engine
        sa.event.listen(engine, "before_cursor_execute", lambda _, __, sql, *___: queries.append(sql))

    lookups = [asyncio.create_task(replicas[n % 2].lookup("Why?")) for n in range(1000)]
    leader = await next_leader(lookups)
    await eventually(lambda: waiting() == 999)
    await replicas[0].store(leader, "Because.")

    assert [text_of(each) for each in await asyncio.gather(*lookups)] == ["Because."] * 999
    assert sum("FROM answers" in sql for sql in queries) < 250


async def test_a_leader_that_gives_up_is_replaced_by_one_follower(start_replica, database_url):
    replicas = [await start_replica(database_url, lease_seconds=600) for _ in range(2)]
    leader = await replicas[0].lookup("Why?")
    lookups = await follow(replicas, 20)

    await replicas[1].release(leader)
    await replicas[0].store(await next_leader(lookups), "Because.")

    assert [text_of(each) for each in await asyncio.gather(*lookups)] == ["Because."] * 19


async def test_a_silent_leader_is_replaced_once_its_renewed_lease_runs_out(start_replica, database_url):
    client = await start_replica(database_url, VirtualClock(START), lease_seconds=10)
    leader = await client.lookup("Why?")
    await client.runtime.advance_to(START + 8)
    await client.call("Renew", RenewRequest(ticket=leader.ticket))
    assert await client.sql("SELECT expires_at FROM leases") == [(START + 18,)]
    lookups = await follow([client], 5)

    await client.runtime.advance_to(START + 18)
    await client.store(await next_leader(lookups), "Because.")

    assert [text_of(each) for each in await asyncio.gather(*lookups)] == ["Because."] * 4


async def test_followers_that_leave_hold_nobody_up(start_replica):
    client = await start_replica(lease_seconds=600)
    leader = await client.lookup("Why?")
    *leaving, staying = await follow([client], 5)
    for lookup in leaving:
        lookup.cancel()
    await eventually(lambda: waiting() == 1)

    await client.release(leader)
    assert (await staying).lease_seconds


async def test_followers_stop_taking_turns_when_every_leader_fails(start_replica):
    client = await start_replica(lease_seconds=600)
    leader = await client.lookup("Why?")
    lookups = await follow([client], 30)

    await client.release(leader)
    leaders = 0
    for lookup in asyncio.as_completed(lookups):
        if (miss := await lookup).lease_seconds:
            leaders += 1
            await client.release(miss)

    assert 2 <= leaders <= 4


async def test_followers_all_go_on_when_the_answer_cannot_be_stored(start_replica):
    clock = VirtualClock(START)
    replicas = [await start_replica(clock=clock) for _ in range(2)]
    leader = await replicas[0].lookup("Why?")
    lookups = await follow(replicas, 20)

    await replicas[0].store(leader, saying("Let me look.", stop_reason="tool_use"))

    assert all(each.ticket for each in await asyncio.gather(*lookups))


async def test_a_follower_goes_on_alone_when_its_time_is_up(start_replica):
    patient, hurried = await start_replica(lease_seconds=600), await start_replica(wait_seconds=0.05)
    await patient.lookup("Why?")

    alone = await hurried.lookup("Why?")
    assert alone.ticket and not alone.lease_seconds
