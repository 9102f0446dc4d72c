"""Chats that loop against a deployment, and never retry."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from tests.faults.balancer import balanced
from tests.router.bodies import CLAUDE, PERSONA
from tests.support import eventually, prose

_LONG_WAIT_SECONDS = 20  # Several stalls in a row on a busy machine. A request that hangs waits longer.

_MOST_REQUESTS = 2000  # Of each client.
_TURNS = 8


def chat_turn(chat, turn):
    """The system prompt has a clock, and a note slides along behind the newest message.

    Neither is tagged, so both cost the cache until the gateway has learned of them from earlier turns.
    """
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": prose(150, seed=f"{chat} {index}")}
        for index in range(2 * turn + 1)
    ]
    messages.insert(max(0, len(messages) - 3), {"role": "user", "content": "[Note: keep to the story.]"})
    clock = f"Current time: 2031-03-04 {chat % 24:02}:{turn:02}:{chat * 7 % 60:02}"
    return {"model": CLAUDE, "max_tokens": 50, "system": f"{clock}\n{PERSONA}", "messages": messages}


@dataclass(frozen=True)
class Outcome:
    status: int  # 0: the connection failed.
    text: str
    headers: dict
    seconds: float
    ended_at: float

    @property
    def id(self):
        return self.headers.get("x-warmline-request-id")

    @property
    def is_whole(self):
        is_stream = "event-stream" in self.headers.get("content-type", "")
        return self.status == 200 and ("message_stop" if is_stream else "stop_reason") in self.text

    @property
    def usage(self):
        return json.loads(self.text)["usage"]


async def ask(http, tenant, body, headers=None):
    started = time.monotonic()
    try:
        async with http.post("/v1/messages", json=body, headers=tenant.headers | (headers or {})) as response:
            status, text = response.status, await response.text()
            returned = {name.lower(): value for name, value in response.headers.items()}
    except (aiohttp.ClientError, TimeoutError) as error:
        status, text, returned = 0, repr(error), {}
    return Outcome(status, text, returned, time.monotonic() - started, time.monotonic())


class Traffic:
    """Every other client streams, and every fourth asks for stored answers."""

    def __init__(self, deployment, tenant, clients=12, pause=0.1):
        self.outcomes, self.http = [], None
        self._deployment, self._tenant, self._clients, self._pause = deployment, tenant, clients, pause
        self._turns, self._is_over = [0] * clients, asyncio.Event()

    @asynccontextmanager
    async def running(self):
        async with balanced(self._deployment.routers) as self.http:
            clients = asyncio.gather(*map(self._loop, range(self._clients)))
            try:
                await self.rounds(1)
                yield self
            finally:
                self._is_over.set()
                await clients

    async def rounds(self, count):
        """Waits until every client has ended `count` more requests."""
        goals = [turns + count for turns in self._turns]
        await eventually(lambda: all(map(int.__ge__, self._turns, goals)), 90)

    async def until(self, condition):
        """`condition` is asked once a round."""
        async with asyncio.timeout(60):
            while not await condition():
                await self.rounds(1)

    @property
    def failures(self):
        return [(each.status, each.text[:200]) for each in self.outcomes if not each.is_whole]

    @property
    def longest_wait(self):
        return max(each.seconds for each in self.outcomes)

    async def unrecorded(self):
        recorded = set(await self._deployment.recorded(self._tenant))
        return [each for each in self.outcomes if each.id and each.id not in recorded]

    async def assert_unharmed(self, patience=_LONG_WAIT_SECONDS):
        """No request failed or waited long, and each has exactly one usage row."""
        print(
            f"{len(self.outcomes)} requests, {len(self.failures)} failed, longest {self.longest_wait:.1f} s"
        )
        assert not self.failures, Counter(self.failures)
        assert self.longest_wait < patience, self.longest_wait
        await self.assert_recorded_once()

    async def assert_recorded_once(self):
        for _ in range(100):
            if not (lost := await self.unrecorded()):
                break
            await asyncio.sleep(0.3)
        assert not lost, f"{len(lost)} rows were lost"
        rows = len(await self._deployment.recorded(self._tenant))
        assert rows == len(self.outcomes), f"{rows} rows for {len(self.outcomes)} requests"

    async def _loop(self, client):
        dice, headers = random.Random(client), {"x-warmline-answers": "exact"} if client % 4 == 0 else {}
        for count in range(_MOST_REQUESTS):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_over.wait(), dice.uniform(0, 2 * self._pause))
                return
            body = chat_turn(client + self._clients * (count // _TURNS), count % _TURNS)
            self.outcomes.append(
                await ask(self.http, self._tenant, body | {"stream": client % 2 == 1}, headers)
            )
            self._turns[client] += 1
