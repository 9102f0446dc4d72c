import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.names import Names
from tests.gateway import Gateway
from warmline_cli.serving.servers import serving
from warmline_cli.serving.wiring import BEHIND_THE_ROUTER
from warmline_cli.simulator import SimulatedProvider

ROOT = Path(__file__).parents[2]


@pytest.fixture
async def names(cleanup):
    if sys.platform != "linux":
        pytest.skip("needs more than one loopback address")
    socket, names = await asyncio.get_running_loop().create_datagram_endpoint(Names, ("127.0.0.1", 0))
    cleanup.callback(socket.close)
    return names


@pytest.fixture
def start_router(start_runtime, names, cleanup):
    """A router that looks for each service under its name in `names`, on port 8788."""

    async def start(**cluster):
        provider = SimulatedProvider()
        targets = {each.name: names.asked_for(f"dns:///{each.name}.test:8788") for each in BEHIND_THE_ROUTER}
        runtime = await start_runtime(
            transport=provider.transport(),
            upstreams=[{"url": "http://relay.test"}],
            http_port=0,
            grpc_port=0,
            cluster=targets | cluster,
        )
        running = await cleanup.enter_async_context(serving(runtime, "router"))
        return Gateway(running.url, running.grpc_address, provider, cleanup)

    return start


@pytest.fixture
def start_assembler(start_runtime, names, cleanup):
    async def start(lifetime=cleanup, **settings):
        place = {"host": names.add("assembler.test"), "http_port": 0, "grpc_port": 8788}
        runtime = await start_runtime(layout="classic", **place, **settings)
        return await lifetime.enter_async_context(serving(runtime, "assembler"))

    return start


@pytest.fixture(scope="session")
def render():
    """The chart's objects by kind and name, for a release `gate` in the namespace `apps`."""
    helm = shutil.which("helm", path=os.environ.get("K8S_BIN", ROOT / ".tools/k8s/bin"))
    if helm is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run deploy/tools.sh, or set K8S_BIN")

    def render(*files, **values):
        chart = ROOT / "deploy/helm/warmline"
        options = [f"--values={path}" for path in (*(chart / file for file in files), "-")]
        command = [
            helm,
            "template",
            "gate",
            chart,
            "--namespace=apps",
            f"--kubeconfig={os.devnull}",
            *options,
        ]
        done = subprocess.run(command, input=yaml.dump(values), text=True, capture_output=True)
        if done.returncode:
            raise ValueError(done.stderr)
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}

    return render
