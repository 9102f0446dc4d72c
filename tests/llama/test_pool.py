import asyncio

import pytest

from tests.gateway import METADATA
from tests.support import prose
from warmline.v1.stats_pb2 import LAYER_KV, ListRequestsRequest
from warmline.v1.stats_pb2_grpc import StatsServiceStub

pytestmark = [pytest.mark.llama, pytest.mark.timeout(600)]


async def test_chats_reuse_their_tokens_in_a_pool_and_outlive_a_server(start_llama, start_gateway):
    servers = dict(
        zip(("llama-a", "llama-b"), await asyncio.gather(start_llama(), start_llama()), strict=True)
    )
    gateway = await start_gateway(
        upstreams=[{"name": name, "url": each.url} for name, each in servers.items()]
    )
    chats = [[], [], []]

    async def next_turns():
        usages = []
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number}. {prose(20, number + len(chat))}"})
            reply = await gateway.openai.chat.completions.create(model="smollm2", messages=chat, max_tokens=1)
            chat.append({"role": "assistant", "content": "Noted."})
            usages.append(reply.usage)
        await gateway.settle()
        return usages

    first, second = await next_turns(), await next_turns()
    for earlier, later in zip(first, second, strict=True):
        assert later.prompt_tokens_details.cached_tokens >= earlier.prompt_tokens - 1
    computed = sum(each.prompt_tokens - each.prompt_tokens_details.cached_tokens for each in first + second)
    assert await gateway.metric('warmline_server_computed_tokens{upstream="llama-') == computed
    calls = await StatsServiceStub(gateway.channel).ListRequests(ListRequestsRequest(), metadata=METADATA)
    assert {call.record.layer for call in calls.requests} == {LAYER_KV}

    servers[calls.requests[0].record.upstream].stop()
    assert [each.completion_tokens for each in await next_turns()] == [1, 1, 1]
