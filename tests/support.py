"""Small helpers that tests of every service use."""

import asyncio
import inspect
import itertools
import os
import random
import socket
from contextlib import suppress

from warmline.auth import LOCAL_TENANT, Caller
from warmline.dialects import dialect_of
from warmline.upstreams.resolving import Upstreams

MASTER_KEY = "a master key for tests, and only for tests"
START = 1_790_000_000.0

_WORDS = ("amber", "bridge", "cloud", "dune", "ember", "field", "grove", "harbor", "inlet", "orchard")

_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(random.randrange(12_000, 24_000) // _WORKERS * _WORKERS + _WORKER, _WORKERS)


def pool_for(settings, model, dialect, key=""):
    operator = Caller(LOCAL_TENANT, provider_key=key, may_use_configured_keys=True)
    return Upstreams(settings).pool(model, dialect_of(dialect), operator)


def prose(tokens, seed=0):
    """Made-up text of about `tokens` tokens, in lines of about a hundred. Each seed gives another."""
    words = random.Random(seed).choices(_WORDS, k=max(1, round(tokens * 4 / 6.3)))
    return "\n".join(" ".join(words[start : start + 64]) for start in range(0, len(words), 64))


def free_port():
    """One that stays free: it is below those that the system hands out, and no other test is given it."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


async def eventually(condition, seconds=30):
    """Wait until `condition()`, which may be async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)
