"""Two replicas of every service."""

import asyncio
import math

import pytest

from tests.faults.balancer import balanced
from tests.faults.traffic import Traffic, ask, chat_turn

pytestmark = pytest.mark.faults


async def hit_rate(deployment, headers=None, chats=8, turns=12):
    """Each request has a connection of its own, and follows the previous reply at once."""
    [tenant] = await deployment.new_tenants(1)

    async def chat(number):
        await asyncio.sleep(number * 0.3)
        return [(await ask(http, tenant, chat_turn(number, turn), headers)).usage for turn in range(turns)]

    async with balanced(deployment.routers, keep_alive=False) as http:
        await chat(0)
        usages = [usage for each in await asyncio.gather(*map(chat, range(1, chats))) for usage in each]
    read = sum(usage["cache_read_input_tokens"] for usage in usages)
    return read / (
        read + sum(usage["input_tokens"] + usage["cache_creation_input_tokens"] for usage in usages)
    )


async def test_replicas_without_stickiness_hit_within_a_point_of_one_process(cluster, single):
    alone, replicated = await hit_rate(single), await hit_rate(cluster)
    print(f"token hit rate: {alone:.2%} in one process, {replicated:.2%} with replicas")
    assert alone > 0.75  # Out of reach while the clock stays at the top of the prompt.
    assert replicated == pytest.approx(alone, abs=0.01)


async def test_a_rolling_restart_of_every_service_under_100_clients_fails_no_request(cluster):
    [tenant] = await cluster.new_tenants(1)
    async with Traffic(cluster, tenant, clients=100, pause=2).running() as traffic:
        for wave in zip(*cluster.services.values(), strict=True):
            assert await asyncio.gather(*(process.stop() for process in wave)) == [0] * len(wave)
            await cluster.start(wave)
            await traffic.rounds(1)
    await traffic.assert_unharmed(patience=math.inf)  # Ten start-ups can take all of a small machine.
