"""The server's log leaves out other libraries' routine lines."""

import subprocess
import sys

SERVE = """
import logging
from warmline.settings import Settings
from warmline_cli.serving import process

async def serve(*_):
    for name in ("httpx", "httpx2", "warmline"):
        logging.getLogger(name).info("from %s", name)

process._serve = serve
process.run(Settings(data_dir="."), "serve", None)
"""


def test_the_requests_of_http_clients_are_not_logged(tmp_path):
    done = subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, capture_output=True, text=True)
    assert [line.partition(" INFO ")[2] for line in done.stderr.splitlines()] == ["from warmline"]
