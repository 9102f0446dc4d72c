import pytest

from warmline_cli.simulator import SimulatedProvider


@pytest.fixture
def provider():
    return SimulatedProvider()


@pytest.fixture
def url(provider):
    with provider.serving_in_thread() as url:
        yield url
