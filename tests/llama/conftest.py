import itertools
import os

import pytest

from tests.llama.servers import LlamaServer


def pytest_configure(config):
    config.addinivalue_line("markers", "llama: runs a real llama.cpp server")


@pytest.fixture
def start_llama(tmp_path, cleanup):
    """Each call starts another server, with any further arguments of `llama-server`."""
    if not (os.environ.get("LLAMA_BIN") and os.environ.get("LLAMA_MODEL")):
        pytest.skip("set LLAMA_BIN and LLAMA_MODEL; tools/llama/setup.sh prints them")
    numbers = itertools.count()

    async def start(*arguments, **options):
        server = LlamaServer(tmp_path / f"llama-{next(numbers)}.log", *arguments, **options)
        cleanup.callback(server.stop)
        await server.wait_until_ready()
        return server

    return start
