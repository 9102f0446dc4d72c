"""Deployments that the tests share. A test may leave processes dead or stopped: the next gets them back."""

import signal
from pathlib import Path

import pytest

from tests.faults.deployment import Deployment
from warmline_cli.simulator import SimulatedProvider


def pytest_configure(config):
    config.addinivalue_line("markers", "faults: slow tests that harm real processes")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(300))


@pytest.fixture(scope="session")
def upstream():
    """A provider and its address. It takes a moment to answer, so that faults find requests in flight."""
    provider = SimulatedProvider(latency=0.1, chunk_delay=0.02)
    with provider.serving_in_thread() as url:
        yield provider, url


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory, upstream, postgres):
    folder = tmp_path_factory.mktemp("cluster")
    deployment = Deployment(folder, *upstream, replicas=2, database_url=postgres.new_database())
    yield deployment
    deployment.kill()


@pytest.fixture(scope="session")
def _single(tmp_path_factory, upstream):
    folder = tmp_path_factory.mktemp("single")
    deployment = Deployment(folder, *upstream, router={"upstream_timeout_seconds": 5})
    yield deployment
    deployment.kill()


@pytest.fixture
async def cluster(_cluster, cleanup):
    """Two replicas of every service, on PostgreSQL."""
    return await _revived(_cluster, cleanup)


@pytest.fixture
async def single(_single, cleanup):
    """`warmline serve`, on SQLite."""
    return await _revived(_single, cleanup)


async def _revived(deployment, cleanup):
    await deployment.start()
    for process in deployment.processes:
        cleanup.callback(process.signal, signal.SIGCONT)
    return deployment
