import sqlalchemy as sa

from tests.support import START, eventually
from warmline.clock import VirtualClock
from warmline.storage.database import metadata
from warmline.storage.records import Records, records_table

TABLE = records_table("notes")
metadata.remove(TABLE)
FOREVER = 1e12


async def open_notes(runtime, limit=10):
    await runtime.database.run(lambda connection: TABLE.create(connection, checkfirst=True))
    return Records(runtime, TABLE, str, limit=limit, anchors_of=lambda text: [len(text)])


async def test_writes_and_deletions_reach_another_process(start_runtime, database_url):
    first, second = [await open_notes(await start_runtime(database_url=database_url)) for _ in range(2)]

    async def second_sees(value):
        return (await second.of("ann")).get("a") == value

    for value in ("one", "three"):
        (await first.of("ann")).put("a", value, FOREVER)
        await first.save()
        await eventually(lambda value=value: second_sees(value))
    assert (await second.of("ann")).find(5) == ("a",)
    assert (await second.of("ann")).find(3) == ()
    assert (await second.of("bob")).get("a") is None

    assert await first.erase("ann") == 1
    await eventually(lambda: second_sees(None))


async def test_records_are_encrypted_bounded_and_expire(start_runtime, database_url):
    runtime = await start_runtime(clock=VirtualClock(START), database_url=database_url)
    notes = await open_notes(runtime, limit=2)
    records = await notes.of("ann")
    for number in range(3):
        records.put(str(number), "a secret", START + 10 * number)
    await notes.save()

    stored = await runtime.database.run(
        lambda connection: connection.scalars(sa.select(TABLE.c.sealed)).all()
    )
    assert [b"secret" in sealed for sealed in stored if sealed] == [False, False]
    await runtime.advance_to(START + 15)
    assert records.items() == [("2", "a secret")]


async def test_a_lease_has_one_holder_until_it_runs_out(start_runtime, database_url):
    runtime = await start_runtime(clock=VirtualClock(START), database_url=database_url)
    holder = await runtime.leases.claim("job", 60)

    assert holder and await runtime.leases.claim("job", 60) is None
    assert await runtime.leases.claim("job", 60, holder) == holder
    await runtime.advance_to(START + 61)
    assert await runtime.leases.claim("job", 60) not in (None, holder)
