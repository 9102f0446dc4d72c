"""A lasting fault is logged once, with its cause."""

import logging

import pytest

from tests.router.bodies import messages_body
from tests.router.test_healing import Broken, complete, router_alone
from tests.support import eventually, free_port
from warmline.complaints import Complaints
from warmline.storage.database import DatabaseDown
from warmline_cli.simulator import SimulatedProvider


@pytest.fixture(autouse=True)
def nothing_said_yet():
    for logger in logging.root.manager.loggerDict.values():
        for each in getattr(logger, "filters", ()):
            if isinstance(each, Complaints):
                each._made.clear()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_an_upstream_that_cannot_be_reached(start_gateway, caplog):
    gateway = await start_gateway(upstreams=[{"url": f"http://127.0.0.1:{free_port()}", "name": "relay"}])
    for _ in range(3):
        assert (await gateway.post(messages_body())).status_code == 503
    [warning] = warnings_in(caplog)
    assert "relay" in warning and "Cannot connect" in warning


@pytest.mark.parametrize("stalls", [False, True])
async def test_services_that_fail(start_runtime, caplog, stalls):
    router = await router_alone(start_runtime, SimulatedProvider(), Broken(stalls))
    for _ in range(3):
        await complete(router, messages_body())
        await router.runtime.settle()
        await router.pipeline.outbox.flush()
    named = sorted(warning.partition(":")[0].split()[-1] for warning in warnings_in(caplog))
    assert named == ["assembler", "stats", "summarizer"]


async def test_background_work_that_keeps_failing_hides_no_other_fault(start_runtime, caplog):
    runtime, faults = await start_runtime(), [DatabaseDown("the disk is full"), KeyError("bug")] * 3

    async def chore():
        if faults:
            raise faults.pop()

    runtime.every(0.001, chore)
    await eventually(lambda: not faults)
    assert warnings_in(caplog) == ["Background work failed", "Background work failed: the disk is full"]
