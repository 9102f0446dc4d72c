"""Everyday mistakes get one line that names the cause."""

import socket

import pytest

from tests.support import free_port


@pytest.mark.parametrize(("taken", "other"), [("--http-port", "--grpc-port"), ("--grpc-port", "--http-port")])
async def test_a_port_in_use_names_the_flag_to_change(warmline, taken, other):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        code, _, errors = await warmline("serve", taken, holder.getsockname()[1], other, 0)
    assert (code, errors.count("\n")) == (1, 1)
    assert f"choose another with {taken}" in errors


async def test_a_data_folder_that_cannot_be_made_is_named(warmline, tmp_path):
    (tmp_path / "file").touch()
    code, _, errors = await warmline("stats", "--data-dir", "file/data")
    assert code == 1
    assert "file/data" in errors.splitlines()[-1]
    assert "Traceback" not in errors


async def test_a_command_says_when_it_found_no_database(warmline):
    assert "Starting an empty database" in (await warmline("hosts"))[2]
    assert (await warmline("hosts"))[2] == ""


async def test_warming_without_a_gateway_says_to_start_one(warmline, trace_of):
    path = trace_of({"body": {"model": "claude-sonnet-4-6", "system": "Be brief.", "messages": []}})
    code, _, errors = await warmline("warm", path, "--yes", "--url", f"http://127.0.0.1:{free_port()}")
    assert code == 1
    assert "start `warmline serve`" in errors
