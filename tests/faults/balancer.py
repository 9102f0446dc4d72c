"""What a Kubernetes Service does: each new connection goes to any replica that was ready when last probed."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager, suppress

import aiohttp

_PROBE_SECONDS = 0.25


class _ReadyReplicas(aiohttp.abc.AbstractResolver):
    def __init__(self, ports):
        self._ports, self._ready, self._dice = ports, set(ports), random.Random(0)

    async def resolve(self, host, port=0, family=socket.AF_INET):
        port = self._dice.choice(sorted(self._ready) or self._ports)
        return [
            {"hostname": host, "host": "127.0.0.1", "port": port, "family": family, "proto": 0, "flags": 0}
        ]

    async def watch(self):
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            self._ready = {port for port in self._ports if await is_ready(port)}

    async def close(self):
        pass


async def is_ready(port):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/readyz") as response:
            return response.status == 200
    return False


@asynccontextmanager
async def balanced(routers, *, keep_alive=True):
    """An HTTP client. A connection stays with its replica, ready or not, until either side closes it."""
    replicas = _ReadyReplicas([router.http_port for router in routers])
    connector = aiohttp.TCPConnector(
        resolver=replicas, family=socket.AF_INET, use_dns_cache=False, limit=0, force_close=not keep_alive
    )
    watching, patience = asyncio.create_task(replicas.watch()), aiohttp.ClientTimeout(total=60)
    try:
        async with aiohttp.ClientSession("http://localhost", connector=connector, timeout=patience) as http:
            yield http
    finally:
        watching.cancel()
