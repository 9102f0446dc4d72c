"""The router through its generated stub."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.gateway import KEY, METADATA
from tests.router.bodies import PERSONA, chat_body, messages_body
from tests.support import eventually
from warmline.v1.common_pb2 import DIALECT_CHAT, MODE_OR_BLOCKS
from warmline.v1.router_pb2 import CompleteRequest, ResolveRequest, StreamRequest
from warmline.v1.stats_pb2 import ListRequestsRequest
from warmline.v1.stats_pb2_grpc import StatsServiceStub
from warmline_cli.simulator import Fail, SimulatedProvider, Stall

BODY = json.dumps(messages_body()).encode()
EXAMPLES = Path(__file__).parents[2] / "examples"


async def test_the_upstreams_status_headers_and_error_body_are_carried(start_gateway):
    gateway = await start_gateway()
    gateway.provider.script(*[Fail(429, headers={"retry-after": "3"}, body=b"slow down")] * 2)
    whole = await gateway.router.Complete(CompleteRequest(body=BODY))
    first, _ = [part async for part in gateway.router.Stream(StreamRequest(body=BODY))]
    assert (whole.status, whole.headers["retry-after"], whole.body) == (429, "3", b"slow down")
    assert (first.status, first.headers["retry-after"], first.data) == (429, "3", b"slow down")


async def test_bad_calls_get_the_proper_status_code(start_gateway):
    gateway = await start_gateway()
    cases = [
        (CompleteRequest(), (), "INVALID_ARGUMENT"),
        (CompleteRequest(body=b"{"), (), "INVALID_ARGUMENT"),
        (CompleteRequest(body=BODY, headers={"x-note": "a\r\nb: c"}), (), "INVALID_ARGUMENT"),
        (CompleteRequest(body=BODY + b" " * (33 << 20)), (), "OUT_OF_RANGE"),
        (CompleteRequest(body=BODY), [("x-api-key", "wl-unknown")], "UNAUTHENTICATED"),
    ]
    for call, metadata, code in cases:
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await gateway.router.Complete(call, metadata=metadata)
        assert error.value.code().name == code
    assert (await gateway.router.Complete(CompleteRequest(body=BODY + b" " * (8 << 20)))).status == 200


async def test_a_deadline_and_a_cancellation_reach_the_provider_and_count_as_partial(start_gateway):
    gateway = await start_gateway()
    gateway.provider.script(Stall(after_chunks=2), Stall())
    stream = gateway.router.Stream(StreamRequest(body=BODY))
    while not (await stream.read()).data:
        pass
    stream.cancel()
    await eventually(lambda: gateway.provider.received[0].disconnected)
    with pytest.raises(grpc.aio.AioRpcError, match="DEADLINE_EXCEEDED"):
        await gateway.router.Complete(CompleteRequest(body=BODY), timeout=1)
    await eventually(lambda: all(each.disconnected for each in gateway.provider.received))
    await gateway.settle()
    listed = await StatsServiceStub(gateway.channel).ListRequests(ListRequestsRequest())
    assert {each.record.partial for each in listed.requests} == {True}
    assert listed.requests[-1].record.usage.cache_reported


async def test_resolve_reports_the_pin_and_a_steady_opening_hash_without_calling_the_provider(start_gateway):
    gateway = await start_gateway(SimulatedProvider(flavour="openrouter"), mode="or-blocks")
    calls = [{"body": json.dumps(chat_body(turns)).encode(), "dialect": DIALECT_CHAT} for turns in (1, 2)]
    first = await gateway.router.Resolve(ResolveRequest(**calls[0]), metadata=METADATA)
    assert first.route.mode == MODE_OR_BLOCKS and not gateway.provider.received
    await gateway.router.Complete(CompleteRequest(**calls[0]), metadata=METADATA)
    second = await gateway.router.Resolve(ResolveRequest(**calls[1]), metadata=METADATA)
    assert second.pin == gateway.provider.received[0].body["session_id"]
    assert second.opening_hash == first.opening_hash != ""


async def test_every_service_has_health_and_reflection(start_gateway):
    gateway = await start_gateway()
    asking = reflection_pb2_grpc.ServerReflectionStub(gateway.channel).ServerReflectionInfo
    [listing] = [each async for each in asking([reflection_pb2.ServerReflectionRequest(list_services="")])]
    ours = [each.name for each in listing.list_services_response.service if each.name.startswith("warmline")]
    assert len(ours) == 6
    for name in ("", *ours):
        health = await health_pb2_grpc.HealthStub(gateway.channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )
        assert health.status == health.SERVING


async def python(*arguments, typed=""):
    command, environment = [sys.executable, *arguments], os.environ | {"API_KEY": KEY}
    return await asyncio.to_thread(subprocess.check_output, command, input=typed, env=environment, text=True)


async def test_the_examples_run(start_gateway, cleanup, tmp_path):
    gateway = await start_gateway()
    assert await python(EXAMPLES / "complete.py", gateway.grpc_address) == "This is a simulated reply.\n"
    (persona := tmp_path / "persona.txt").write_text(PERSONA)
    url = await cleanup.enter_async_context(gateway.provider.serving()) + "/v1/messages"
    said = await python(
        EXAMPLES / "send_it_yourself.py", persona, gateway.grpc_address, url, typed="Hi\nAgain\n"
    )
    assert "VERDICT_HIT" in said.splitlines()[1]


async def test_importing_the_stubs_loads_no_server_code():
    loaded = await python("-c", "import sys, warmline.v1.router_pb2_grpc; print(*sys.modules)")
    assert not {"warmline_router", "warmline.runtime", "sqlalchemy", "uvicorn", "httpx"} & set(loaded.split())
