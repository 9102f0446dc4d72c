"""Replicas behind one name. Each buys another cache lifetime, so a request shows which one laid it out."""

import asyncio
import itertools
from contextlib import AsyncExitStack

import grpc

from tests.router.bodies import messages_body, ttls_in
from tests.support import eventually

_TENANTS = itertools.count(1)


async def send(router):
    """As a new tenant, for whom nothing is warm and no write has gone unread."""
    assert (await router.post(messages_body(), key=f"sk-{next(_TENANTS)}")).status_code == 200


def replicas_seen(router):
    """One for each request; `None` where the router went on without an assembler."""
    return [next(iter(ttls_in(each.body)), None) for each in router.provider.received if each.body]


async def test_calls_are_spread_over_the_replicas(start_router, start_assembler):
    await start_assembler(ttl="5m")
    await start_assembler(ttl="1h")
    router = await start_router()

    async def both_take_their_share():
        await asyncio.gather(*(send(router) for _ in range(20)))
        return min(replicas_seen(router)[-20:].count(ttl) for ttl in ("5m", "1h")) >= 7

    await eventually(both_take_their_share)
    assert None not in replicas_seen(router)


async def test_a_new_replica_is_found_and_an_old_one_leaves_without_a_lost_call(
    start_router, start_assembler, names, cleanup
):
    old = await cleanup.enter_async_context(AsyncExitStack())
    await start_assembler(old, ttl="5m")
    router, finished = await start_router(), asyncio.Event()

    async def client():
        while not finished.is_set():
            await send(router)
            await asyncio.sleep(0.05)

    async with asyncio.TaskGroup() as clients:
        for _ in range(3):
            clients.create_task(client())
        await eventually(lambda: replicas_seen(router))
        await start_assembler(ttl="1h")
        await eventually(lambda: "1h" in replicas_seen(router))
        await old.aclose()
        del names.addresses["assembler.test"][0]
        sent = len(router.provider.received)
        await eventually(lambda: len(router.provider.received) > sent + 12)
        finished.set()
    assert None not in replicas_seen(router)
    assert set(replicas_seen(router)[-6:]) == {"1h"}


async def test_a_call_that_a_stopping_replica_cancels_goes_to_another(
    start_router, start_assembler, names, cleanup
):
    cancelled = []

    async def cancel(request, context):
        cancelled.append(request)
        await context.abort(grpc.StatusCode.CANCELLED, "")

    handlers = {"Assemble": grpc.unary_unary_rpc_method_handler(cancel)}
    stopping = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("warmline.v1.AssemblerService", handlers)]
    )
    stopping.add_insecure_port(f"{names.add('assembler.test')}:8788")
    await stopping.start()
    cleanup.push_async_callback(stopping.stop, None)
    await start_assembler(ttl="5m")
    router = await start_router()

    async def is_cancelled_yet_laid_out():
        cancelled.clear()
        await asyncio.gather(*(send(router) for _ in range(3)))
        return cancelled and None not in replicas_seen(router)[-3:]

    await eventually(is_cancelled_yet_laid_out)
