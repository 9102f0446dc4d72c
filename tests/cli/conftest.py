import asyncio
import json

import pytest

from tests.gateway import WARMLINE, environment_for


@pytest.fixture
def warmline(tmp_path):
    """Runs the command as a user would. Returns its exit code, its output and its errors."""

    async def run(*words, answer=b"", environment=None, **settings):
        process = await asyncio.create_subprocess_exec(
            WARMLINE,
            *map(str, words),
            env=environment_for({"data_dir": tmp_path / "data"} | settings) | (environment or {}),
            cwd=tmp_path,
            **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE),
        )
        output, errors = await process.communicate(answer)
        return process.returncode, output.decode(), errors.decode()

    return run


@pytest.fixture
def trace_of(tmp_path):
    """Writes a trace from rows that need only `at` and `body`."""

    def write(*rows):
        path, usual = tmp_path / "trace.jsonl", {"path": "/v1/messages", "headers": {"x-api-key": "a-key"}}
        path.write_text("".join(json.dumps(usual | row) + "\n" for row in rows))
        return path

    return write
