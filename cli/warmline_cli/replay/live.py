"""A replay against a real upstream: Warmline's policy alone, once."""

from collections.abc import Iterable

import httpx

from warmline.clock import VirtualClock
from warmline.provider import _Network
from warmline.settings import Settings
from warmline.trace import Call
from warmline_cli.replay.player import Failure, open_player


async def run(settings: Settings, calls: Iterable[Call], start: float) -> list[Failure]:
    async with open_player(settings, VirtualClock(start), _Network()) as player:
        return [failure async for failure in player.play(calls)]
