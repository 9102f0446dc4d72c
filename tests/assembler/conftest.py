import pytest

from tests.assembler.harness import Bench
from tests.support import START
from warmline.clock import VirtualClock
from warmline.v1.assembler_pb2 import DESCRIPTOR
from warmline.v1.assembler_pb2_grpc import AssemblerServiceStub
from warmline_assembler.service import Assembler


@pytest.fixture
def start_bench(start_runtime, serve_rpc):
    async def start(clock=None, ledger=None, **settings):
        runtime = await start_runtime(clock or VirtualClock(START), **settings)
        channel = await serve_rpc(
            runtime, DESCRIPTOR.services_by_name["AssemblerService"], Assembler(runtime)
        )
        return Bench(runtime, AssemblerServiceStub(channel), ledger)

    return start


@pytest.fixture
async def bench(start_bench):
    return await start_bench()
