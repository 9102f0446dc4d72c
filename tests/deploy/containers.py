"""Runs what a container would run, as a process with its own loopback address and its own folder as root."""

import asyncio
import re
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.gateway import KEY, WARMLINE, Gateway, environment_for
from tests.router.bodies import messages_body, ttls_in
from tests.support import eventually
from warmline.v1.common_pb2 import ForgetRequest

DEPLOY = Path(__file__).parents[2] / "deploy"
_IMAGE_SETTINGS = dict(re.findall(r"(WARMLINE_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))


class Container:
    def __init__(self, root, address, names, *, arguments, environment, files, folder="/data"):
        def here(value):
            if value.startswith("dns:///"):
                return names.asked_for(value)
            return f"{root}{value}" if value.startswith("/") else {"0.0.0.0": address}.get(value, value)

        Path(here("/data")).mkdir(parents=True)
        for path, text in files.items():
            Path(here(path)).parent.mkdir(parents=True, exist_ok=True)
            Path(here(path)).write_text(text)
        ours = {name: here(value) for name, value in (_IMAGE_SETTINGS | environment).items()}
        self.address, self._arguments, self._log = address, arguments, root / "log"
        self._place = {"env": environment_for({}) | ours, "cwd": here(folder)}

    async def run(self, *arguments):
        """To its end. Without `arguments`, the container's own."""
        command = [WARMLINE, *(arguments or self._arguments)]
        done = await asyncio.to_thread(subprocess.run, command, **self._place, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    async def start(self, cleanup):
        with self._log.open("w") as log:
            process = subprocess.Popen([WARMLINE, *self._arguments], **self._place, stdout=log, stderr=log)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        await eventually(lambda: "is listening on" in self._log.read_text() or process.poll() is not None, 90)
        assert process.poll() is None, self._log.read_text()


async def check_strangers_are_refused(running, hostname, authority):
    """No service behind the router answers in the clear, or to a caller that has no certificate."""
    for name in running.keys() - {"router"}:
        target = f"{running[name].address}:8788"
        expected = [("grpc.ssl_target_name_override", hostname.format(name))]
        trusting = grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(authority.encode()), expected)
        for channel in (grpc.aio.insecure_channel(target), trusting):
            async with channel:
                with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                    await HealthStub(channel).Check(HealthCheckRequest())


async def check_every_service_answers(router, ports, provider, cleanup):
    """Sends a request through the router, which only a gateway key may do."""
    key = await router.run("keys", "create", "team")
    gateway = Gateway(
        f"http://{router.address}:{ports[0]}", f"{router.address}:{ports[1]}", provider, cleanup
    )
    assert (await gateway.post(messages_body(), key=KEY)).status_code == 401

    async def is_laid_out():
        assert (await gateway.post(messages_body(turns=2), key=key)).status_code == 200
        return ttls_in(provider.received[-1].body)

    async def is_counted():
        page = await gateway.http.get("/cache-stats.json", headers={"x-api-key": key})
        return page.is_success and page.json()["totals"]["requests"]

    await eventually(is_laid_out)
    await eventually(is_counted)
    assert (await gateway.router.Forget(ForgetRequest(), metadata=[("x-api-key", key)])).records  # Asks all.
