"""Small helpers that tests of every service use."""

import asyncio
import inspect
import random
import socket

MASTER_KEY = "a master key for tests, and only for tests"
START = 1_790_000_000.0

_WORDS = ("amber", "bridge", "cloud", "dune", "ember", "field", "grove", "harbor", "inlet", "orchard")


def prose(tokens, seed=0):
    """Made-up text of about `tokens` tokens, in lines of about a hundred. Each seed gives another."""
    words = random.Random(seed).choices(_WORDS, k=max(1, round(tokens * 4 / 6.3)))
    return "\n".join(" ".join(words[start : start + 64]) for start in range(0, len(words), 64))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def eventually(condition, seconds=30):
    """Wait until `condition()`, which may be async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)
