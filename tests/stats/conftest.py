import pytest

from tests.stats.records import PRICES, Books
from tests.support import START
from warmline.clock import VirtualClock
from warmline_stats.service import Stats


@pytest.fixture
def open_books(start_runtime):
    async def start(**settings):
        runtime = await start_runtime(VirtualClock(START), **{"prices": PRICES} | settings)
        return Books(Stats(runtime), runtime)

    return start


@pytest.fixture
async def books(open_books):
    return await open_books()
