"""Prints the CPU time that a gateway spends on a request, for five shapes of traffic, on loopback."""

import argparse
import asyncio
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import rig
from rig import CHAT, MESSAGES, Gateway

CLIENTS = 32
SHAPES = {
    "Small": (MESSAGES, {"system": 1500, "turns": 0}),
    "200 KB": (MESSAGES, {}),
    "200 KB, translated": (CHAT, {}),
    "Stream": (MESSAGES, {"stream": True}),
    "Stream, translated": (CHAT, {"stream": True}),
}


async def measure(name, gateway, upstream_url, headers):
    cells, connector = [], aiohttp.TCPConnector(keepalive_timeout=1)
    async with aiohttp.ClientSession(headers=rig.HEADERS | headers, connector=connector) as client:
        for path, shape in SHAPES.values():
            chats = [rig.chat(path, **shape) for _ in range(CLIENTS)]
            post = rig.poster(client, gateway.url + path)
            cells.append(await rig.cpu_per_call(gateway, post, chats, 4 if "stream" in shape else 25))
        through, direct = [
            await rig.median_wait(rig.poster(client, url + MESSAGES), rig.chat(), 60)
            for url in (gateway.url, upstream_url)
        ]
    rig.row(name, *cells, through - direct, gateway.megabytes())


async def main(options):
    async with rig.upstream(options.upstream_port) as upstream_url, AsyncExitStack() as stack:
        rig.table("CPU ms per request", *SHAPES, "Added ms at 200 KB", "MB")
        async with rig.warmline(upstream_url, "--mode", "anthropic-bp") as gateway:
            await measure("Warmline", gateway, upstream_url, {})
        port = rig.free_port()
        url, script = f"http://127.0.0.1:{port}", Path(__file__).with_name("bare_proxy.py")
        pid = await stack.enter_async_context(
            rig.process([sys.executable, script, str(port), upstream_url], url)
        )
        await measure("Bare proxy", Gateway(url, [pid]), upstream_url, {})
        for name, port, pid, *headers in options.other:
            other = Gateway(f"http://127.0.0.1:{port}", [int(pid)])
            await measure(name, other, upstream_url, dict(header.split(": ", 1) for header in headers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--upstream-port", type=int, default=0, help="where other gateways expect their upstream"
    )
    parser.add_argument(
        "--other", nargs="+", action="append", default=[], metavar="WORD",
        help="a gateway that is already running: NAME PORT PID ['HEADER: VALUE' ...]",
    )  # fmt: skip
    asyncio.run(main(parser.parse_args()))
