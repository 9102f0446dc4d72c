"""PostgreSQL dies or freezes, under load. Each test has a server of its own."""

import asyncio
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.faults.deployment import Deployment
from tests.faults.traffic import Traffic, ask, chat_turn
from tests.support import eventually

pytestmark = pytest.mark.faults


class DoomedPostgres:
    def __init__(self, server):
        self.server, self.url = server, server.new_database()
        self._processes = []

    def freeze(self):
        """The parent first, so that it starts no child that would be missed."""
        parent = psutil.Process(int(Path(self.server.folder, "data/postmaster.pid").read_text().split()[0]))
        parent.suspend()
        self._processes = [parent, *parent.children()]
        self._signal(signal.SIGSTOP)

    async def thaw(self):
        self._signal(signal.SIGCONT)

    def kill(self):
        self.freeze()
        self._signal(signal.SIGKILL)

    async def restart(self):
        await eventually(lambda: not any(each.is_running() for each in self._processes))
        await asyncio.to_thread(self.server.start)

    def _signal(self, number):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@pytest.fixture
def database(postgres):
    with tempfile.TemporaryDirectory() as folder:
        server = type(postgres)(postgres.binaries, folder)
        server.start()
        database = DoomedPostgres(server)
        yield database
        with suppress(psutil.NoSuchProcess):
            database.kill()


@pytest.mark.parametrize(("harm", "heal"), [("kill", "restart"), ("freeze", "thaw")])
async def test_without_the_database_verified_keys_work_others_are_refused_and_no_usage_is_lost(
    database, upstream, tmp_path, cleanup, harm, heal
):
    cluster = Deployment(tmp_path, *upstream, replicas=1, database_url=database.url)
    cleanup.callback(cluster.kill)
    regular, newcomer = await cluster.new_tenants(2)
    await cluster.start()

    async def newcomer_gets():
        return await ask(traffic.http, newcomer, chat_turn(0, 0), {"x-warmline-answers": "exact"})

    async def has_recovered():
        return (await newcomer_gets()).headers.get("x-warmline-cache") == "result-hit"

    async with Traffic(cluster, regular).running() as traffic:
        getattr(database, harm)()
        await asyncio.sleep(3)  # Until every key is due to be checked again.
        await traffic.rounds(2)
        assert (await newcomer_gets()).status == 503
        noticed = len(traffic.outcomes)
        await traffic.rounds(2)
        print(f"longest wait once noticed: {max(each.seconds for each in traffic.outcomes[noticed:]):.1f} s")
        await getattr(database, heal)()
        await traffic.until(has_recovered)
    await traffic.assert_unharmed()


async def test_sigterm_ends_a_process_whose_database_is_frozen(database, upstream, tmp_path, cleanup):
    gateway = Deployment(tmp_path, *upstream, database_url=database.url)
    cleanup.callback(gateway.kill)
    [tenant] = await gateway.new_tenants(1)
    await gateway.start()
    async with Traffic(gateway, tenant).running() as traffic:
        database.freeze()
        await traffic.rounds(1)
    assert await gateway.routers[0].stop() == 0
    assert traffic.failures == []
