"""Apart, the services behave as they do in one process."""

import grpc
import pytest

from tests.gateway import METADATA, Gateway
from tests.router.bodies import PERSONA, messages_body, ttls_in
from tests.support import eventually, free_port
from warmline.v1.stats_pb2 import GetStatsRequest
from warmline.v1.stats_pb2_grpc import StatsServiceStub
from warmline.v1.summarizer_pb2 import RefreshDailyRequest
from warmline.v1.summarizer_pb2_grpc import SummarizerServiceStub
from warmline_cli.serving.servers import serving
from warmline_cli.simulator import SimulatedProvider


@pytest.fixture
def start_apart(start_runtime, cleanup):
    """Only the router is given the flags."""

    async def start(**flags):
        provider, ports = (
            SimulatedProvider(),
            {name: free_port() for name in ("assembler", "summarizer", "stats")},
        )
        same = {
            "transport": provider.transport(),
            "upstreams": [{"url": "http://relay.test"}],
            "http_port": 0,
            "cluster": {name: f"127.0.0.1:{port}" for name, port in ports.items()},
        }
        for name, port in ports.items():
            await cleanup.enter_async_context(serving(await start_runtime(grpc_port=port, **same), name))
        router = await start_runtime(grpc_port=0, **same, **flags)
        running = await cleanup.enter_async_context(serving(router, "router"))
        return Gateway(running.url, running.grpc_address, provider, cleanup)

    return start


@pytest.mark.parametrize(("ttl", "rearrange"), [("1h", False), ("5m", True)])
async def test_the_routers_flags_hold(start_apart, ttl, rearrange):
    gateway = await start_apart(ttl=ttl, rearrange=rearrange)

    await gateway.post(
        messages_body(system=f"{PERSONA}\n<gateway_volatile_context>noon</gateway_volatile_context>")
    )

    sent = gateway.provider.received[-1].body
    assert set(ttls_in(sent)) == {ttl}
    assert ("noon" in str(sent["messages"])) == rearrange


async def test_the_router_serves_the_other_services_calls_with_the_callers_rights_only(start_apart):
    gateway = await start_apart()
    stats = StatsServiceStub(gateway.channel)
    await gateway.post(messages_body())

    async def requests_of(metadata):
        return (await stats.GetStats(GetStatsRequest(), metadata=metadata)).totals.requests

    assert await eventually(lambda: requests_of(METADATA)) == 1
    assert await requests_of([("x-api-key", "sk-someone-else")]) == 0
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await SummarizerServiceStub(gateway.channel).RefreshDaily(
            RefreshDailyRequest(force=True), metadata=METADATA
        )
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
