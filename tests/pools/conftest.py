import asyncio

import pytest
from click.testing import CliRunner

from tests.gateway import KEY
from tests.pools.members import Member
from tests.support import MASTER_KEY
from warmline_cli.main import warmline


@pytest.fixture
def start_member(cleanup):
    async def start(name="server"):
        member = Member(name)
        await member.start()
        cleanup.push_async_callback(member.stop)
        return member

    return start


@pytest.fixture
async def members(start_member):
    return [await start_member(f"server-{number}") for number in range(3)]


@pytest.fixture
def run(tmp_path):
    """Runs a command on the test's data folder, and returns what it printed."""

    async def run(*arguments, typed=None, master=MASTER_KEY, exit_code=0):
        command = [*map(str, arguments), f"--data-dir={tmp_path}"]
        environment = {"WARMLINE_MASTER_KEY": master, "WARMLINE_KEY": KEY}
        result = await asyncio.to_thread(CliRunner().invoke, warmline, command, typed, environment, False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run
