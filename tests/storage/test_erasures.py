"""Each runtime stands for a process of its own. One does the work, and another erases."""

import asyncio
import json
import threading

import pytest
import sqlalchemy as sa

from tests.support import START
from warmline.auth import Caller
from warmline.clock import VirtualClock
from warmline.storage.database import metadata
from warmline.v1 import answers_pb2, assembler_pb2, stats_pb2
from warmline.v1.common_pb2 import DIALECT_MESSAGES, ForgetRequest, Options
from warmline_answers.service import Answers
from warmline_assembler.service import Assembler
from warmline_stats.service import Stats

KEY = {"x-api-key": "sk-ann"}
TABLES = ("conversations", "bound_notes", "answers", "usage_calls")
REPLY = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": "Because."}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 5, "output_tokens": 2},
}


def rows_for(requests):
    """A named session's note is filed twice: by its turn, and by its reply's signature."""
    return [requests * (2 if table == "bound_notes" else 1) for table in TABLES]


class Process:
    def __init__(self, runtime):
        self.runtime = runtime
        self.assembler, self.answers, self.stats = Assembler(runtime), Answers(runtime), Stats(runtime)

    async def begin(self, session):
        """Starts a request, and returns what finishes it."""
        caller = await self.runtime.gate.identify(KEY)
        question = {"model": "claude-opus-5-5", "messages": [{"role": "user", "content": f"Why {session}?"}]}
        body = json.dumps(question).encode()
        lookup = answers_pb2.LookupRequest(body=body, dialect=DIALECT_MESSAGES, refresh=True)
        ticket = (await self.answers.lookup(lookup, caller)).ticket
        options = Options(session=session)
        assemble = assembler_pb2.AssembleRequest(body=body, options=options, volatile=["A note."])
        receipt = (await self.assembler.assemble(assemble, caller)).receipt

        async def finish():
            later = await self.runtime.gate.identify(KEY)  # Only receipt, ticket and record tell its age.
            observe = assembler_pb2.ObserveRequest(receipt=receipt, thinking_signature="signed")
            await self.assembler.observe(observe, later)
            store = answers_pb2.StoreRequest(ticket=ticket, reply=json.dumps(REPLY).encode(), session=session)
            await self.answers.store(store, later)
            record = stats_pb2.UsageRecord(request_id=session, session=session, generation=caller.generation)
            await self.stats.record_usage(stats_pb2.RecordUsageRequest(records=[record]), later)
            await self.assembler.assemble(assemble, caller)  # As for a retry.
            await self.assembler._conversations.save()

        return finish

    async def forget(self, session=""):
        caller = Caller(await self.runtime.gate.tenant_of("sk-ann"))
        for service in (self.assembler, self.answers, self.stats):
            await service.forget(ForgetRequest(session=session), caller)

    async def rows(self):
        def count(sql, table):
            return sql.scalar(sa.select(sa.func.count(table.c.get("sealed", table.c.tenant))))

        tables = [metadata.tables[name] for name in TABLES]
        return await self.runtime.database.run(lambda sql: [count(sql, table) for table in tables])


@pytest.fixture
async def processes(start_runtime, database_url):
    """Their clocks are a year apart."""
    clocks = (VirtualClock(START + 365 * 86_400), VirtualClock(START))
    return [Process(await start_runtime(clock, database_url=database_url)) for clock in clocks]


@pytest.mark.parametrize(("session", "left"), [("", 0), ("diary", 1)])
async def test_what_began_before_an_erasure_is_not_stored_and_what_begins_after_it_is(
    processes, session, left
):
    worker, eraser = processes
    under_way = [await worker.begin(name) for name in ("diary", "other")]
    await eraser.forget(session)
    for finish in under_way:
        await finish()
    assert await eraser.rows() == rows_for(left)

    await eraser.forget(session)
    await (await worker.begin("diary"))()
    assert await eraser.rows() == rows_for(left + 1)


async def test_a_process_that_has_not_heard_of_the_erasure_stores_nothing_either(processes, monkeypatch):
    worker, eraser = processes
    finish = await worker.begin("diary")
    monkeypatch.setattr(worker.runtime.erasures, "_read_news", lambda: asyncio.sleep(0))
    await eraser.forget()
    await finish()
    assert await eraser.rows() == [0] * 4


async def test_an_erasure_waits_for_a_write_that_has_passed_its_check(processes):
    worker, eraser = (each.runtime for each in processes)
    caller, checked, resumed, order = (
        await worker.gate.identify(KEY),
        threading.Event(),
        threading.Event(),
        [],
    )

    def write(connection):
        worker.erasures.guard(connection, [caller])
        checked.set()
        resumed.wait(20)
        order.append("write")

    writing = asyncio.create_task(worker.database.run(write))
    await asyncio.to_thread(checked.wait, 20)
    erasing = asyncio.create_task(eraser.erasures.erase(caller.tenant, [], lambda _: order.append("erase")))
    await asyncio.wait([erasing], timeout=0.2)
    resumed.set()
    await asyncio.gather(writing, erasing)
    assert order == ["write", "erase"]


async def test_a_service_hears_of_an_erasure_before_it_takes_later_work(processes):
    service, router = (each.runtime for each in processes)
    before, heard = await router.gate.identify(KEY), []
    service.erasures.subscribe(lambda: heard.append(service.erasures.is_erased(before, "diary")))
    await router.erasures.erase(before.tenant, ["diary"], lambda _: None)

    after = await service.gate.identify_rpc(dict(router.gate.on_behalf_of(await router.gate.identify(KEY))))
    carried = await service.gate.identify_rpc(dict(router.gate.on_behalf_of(before)))

    assert heard == [True]
    assert [service.erasures.is_erased(each, "diary") for each in (carried, after)] == [True, False]
    assert not service.erasures.is_erased(carried, "other")


async def test_beginning_work_asks_sqlite_nothing(start_runtime):
    runtime, statements = await start_runtime(), []
    sa.event.listen(runtime.database.engine, "before_execute", lambda *_: statements.append(1))
    for _ in range(100):
        await runtime.erasures.catch_up()
    assert len(statements) <= 1  # The listener that runs once a second may have been under way.
