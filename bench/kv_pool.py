"""Two real llama.cpp servers: reused tokens and time to first token, pinned against round-robin.

Needs LLAMA_BIN and LLAMA_MODEL, which `tools/llama/setup.sh` prints. Run it as `python -m bench.kv_pool`.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.llama.servers import LlamaServer
from tests.support import prose
from warmline.runtime import open_runtime
from warmline.settings import Settings
from warmline_cli.serving.servers import serving


class Sample(NamedTuple):
    prompt_tokens: int
    reused_tokens: int
    first_token_seconds: float


async def ask(client: httpx.AsyncClient, url: str, messages: list[dict[str, str]]) -> Sample:
    body = {"model": "smollm2", "messages": messages, "max_tokens": 2, "stream": True}
    body["stream_options"] = {"include_usage": True}
    started, first, usage = time.perf_counter(), 0.0, {}
    async with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if not first and any(choice["delta"].get("content") for choice in event["choices"]):
                    first = time.perf_counter() - started
                usage = event.get("usage") or usage
    reused = usage["prompt_tokens_details"]["cached_tokens"]
    return Sample(usage["prompt_tokens"], reused, first or time.perf_counter() - started)


async def play(routes: dict[str, Iterator[str]], chats: int, turns: int) -> dict[str, list[Sample]]:
    """Each request takes every route in turn, so that other load on the machine slows them alike."""
    histories: list[list[dict[str, str]]] = [[] for _ in range(chats)]
    samples: dict[str, list[Sample]] = {name: [] for name in routes}
    async with httpx.AsyncClient(timeout=600, trust_env=False) as client:
        for turn, (number, history) in itertools.product(range(turns), enumerate(histories)):
            text = f"{number}. {prose(100 if turn else 700, seed=100 * number + turn)}"
            history.append({"role": "user", "content": text})
            for name, urls in routes.items():
                samples[name].append(await ask(client, next(urls), history))
            history.append({"role": "assistant", "content": "Noted."})
    return {name: each[chats:] for name, each in samples.items()}  # First turns are cold either way.


async def measure(chats: int, turns: int) -> dict[str, list[Sample]]:
    """Each route has a pair of servers to itself."""
    async with AsyncExitStack() as stack:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number in range(4):
            servers.append(LlamaServer(folder / f"{number}.log", context=2048))
            stack.callback(servers[-1].stop)
        await asyncio.gather(*(server.wait_until_ready() for server in servers))
        urls = [server.url for server in servers]
        settings = Settings(
            data_dir=folder, http_port=0, grpc_port=0, upstreams=[{"url": url} for url in urls[2:]]
        )
        gateway = await stack.enter_async_context(
            serving(await stack.enter_async_context(open_runtime(settings)))
        )
        return await play(
            {"Round-robin": itertools.cycle(urls[:2]), "Warmline": itertools.repeat(gateway.url)},
            chats,
            turns,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=3, help="an even number would pin round-robin by chance")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print("| Routing | Reused tokens | Median time to first token | Mean |\n|---|---|---|---|")
    for name, samples in asyncio.run(measure(options.chats, options.turns)).items():
        totals, reused, waits = zip(*samples, strict=True)
        share = f"{sum(reused):,} of {sum(totals):,} ({sum(reused) / sum(totals):.0%})"
        print(f"| {name} | {share} | {statistics.median(waits):.2f} s | {statistics.mean(waits):.2f} s |")


if __name__ == "__main__":
    main()
