"""Real llama.cpp servers on loopback. `tools/llama/setup.sh` installs what they need."""

import os
import subprocess
from pathlib import Path

import httpx

from tests.support import eventually, free_port


class LlamaServer:
    def __init__(self, log: Path, *arguments: str, context: int = 4096):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        program = Path(os.environ["LLAMA_BIN"], "llama-server")
        command = [program, "--model", os.environ["LLAMA_MODEL"], "--host", "127.0.0.1", "--port", str(port)]
        command += [
            "--ctx-size",
            str(context),
            "--parallel",
            "1",
            "--threads",
            "1",
            "--metrics",
            "--temp",
            "0",
        ]
        with log.open("w") as output:
            self.process = subprocess.Popen([*command, *arguments], stdout=output, stderr=output)

    async def wait_until_ready(self):
        await eventually(self._is_ready, 120)

    def stop(self):
        self.process.kill()
        self.process.wait()

    async def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            async with httpx.AsyncClient(trust_env=False) as client:
                return (await client.get(f"{self.url}/health")).is_success
        except httpx.TransportError:
            return False
