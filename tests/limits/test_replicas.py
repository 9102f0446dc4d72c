"""What routers share through their database: limits on requests, and usage that waits for stats."""

import asyncio
from collections import Counter

from tests.pools.test_limits import open_requests
from tests.router.bodies import messages_body
from tests.router.test_healing import complete
from tests.support import MASTER_KEY, START, eventually
from warmline.clock import VirtualClock
from warmline.errors import Unavailable
from warmline.runtime import open_runtime
from warmline.settings import Settings
from warmline.storage.database import DatabaseDown
from warmline_cli.serving.wiring import build_router
from warmline_cli.simulator import SimulatedProvider


async def status(gateway):
    return (await gateway.post(messages_body())).status_code


async def test_routers_share_a_rate_and_a_new_one_knows_it(start_gateway, database_url):
    clock, limits = VirtualClock(START), {"limits": {"*": {"requests_per_minute": 6}}}
    routers = [await start_gateway(clock=clock, database_url=database_url, router=limits) for _ in range(2)]
    assert Counter(await asyncio.gather(*map(status, routers * 10))) == {200: 6, 429: 14}
    fresh = await start_gateway(clock=clock, database_url=database_url, router=limits)
    assert await status(fresh) == 429
    await fresh.runtime.advance_to(START + 10)
    assert [await status(each) for each in routers] == [200, 429]


async def test_routers_share_the_places_for_open_requests(start_gateway, database_url):
    clock, limits = VirtualClock(START), {"limits": {"*": {"concurrent_requests": 2}}}
    one, other = [
        await start_gateway(clock=clock, database_url=database_url, router=limits) for _ in range(2)
    ]
    async with open_requests(one, 2):
        assert await status(other) == 429
    await one.settle()
    assert await status(other) == 200
    await other.settle()
    async with open_requests(one, 2):
        await other.runtime.advance_to(START + 31)  # As if their router had been killed, and renewed nothing.
        assert await status(other) == 200


async def test_without_the_database_a_router_counts_for_itself(start_gateway, monkeypatch):
    gateway = await start_gateway(
        clock=VirtualClock(START), router={"limits": {"*": {"requests_per_minute": 2}}}
    )
    assert await status(gateway) == 200

    def fail(work):
        raise DatabaseDown("it is away")

    with monkeypatch.context() as outage:
        outage.setattr(gateway.runtime.database, "_transact", fail)
        assert [await status(gateway), await status(gateway)] == [200, 429]


async def test_usage_outlasts_a_router_whose_folder_goes_with_it(start_gateway, postgres, tmp_path):
    async def away(request, caller):
        raise Unavailable("it is away")

    url, upstreams = postgres.new_database(), [{"url": "http://relay.test"}]
    settings = Settings(
        data_dir=tmp_path / "pod", database_url=url, master_key=MASTER_KEY, upstreams=upstreams
    )
    async with open_runtime(settings, transport=SimulatedProvider().transport()) as runtime:
        router = build_router(runtime)
        router.services.stats.record_usage = away
        await complete(router, messages_body())
    assert not any(tmp_path.glob("pod/usage-spool/*"))

    successor = await start_gateway(database_url=url)
    assert await eventually(lambda: successor.services["router"].pipeline.outbox.flush())
    assert (await successor.totals(key=""))["requests"] == 1
