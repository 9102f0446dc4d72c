"""A damaged or missing database, or a lost key: nothing is overwritten, and one line says what to do."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from tests.router.bodies import messages_body
from tests.storage.released import make
from tests.storage.test_released_data import KNOWN
from tests.support import MASTER_KEY
from warmline.errors import Misconfigured
from warmline.runtime import open_runtime
from warmline.settings import Settings
from warmline.storage.database import DatabaseDown
from warmline_cli.main import warmline

RUBBISH = b"\xfe" * 4096


@pytest.fixture
def file(tmp_path):
    return tmp_path / "warmline.db"


@pytest.fixture
def full(file):
    """Holds every kind of record."""
    with closing(sqlite3.connect(file)) as sql:
        sql.executescript(f"PRAGMA journal_mode=WAL; {(make.HERE / 'warmline.sql').read_text()}")


async def start_and_stop(folder, **settings):
    async with open_runtime(Settings(data_dir=folder, **settings)) as runtime:
        return await runtime.gate.create_key("ada")


async def error_of(folder, *words, master=make.MASTER_KEY):
    command, environment = [*words, f"--data-dir={folder}"], {"WARMLINE_MASTER_KEY": master}
    result = await asyncio.to_thread(CliRunner().invoke, warmline, command, None, environment, False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1), result.output
    return result.stderr


def damage(file, *tables):
    with closing(sqlite3.connect(file)) as sql:
        roots = sql.execute("SELECT tbl_name, rootpage FROM sqlite_master WHERE rootpage").fetchall()
    with file.open("r+b") as raw:
        for page in (page for table, page in roots if table in tables):
            raw.seek((page - 1) * len(RUBBISH))
            raw.write(RUBBISH)


async def ask_of_everything(gateway, key):
    later = [{"role": "assistant", "content": KNOWN["thought"]}, {"role": "user", "content": "And now?"}]
    for body, headers in (
        (make.chat("bees", 16), make.summarised("bees")),
        (make.thinking("It is high tide.", *later), None),
        (make.chat("stars", 1), {"x-warmline-answers": "exact"}),
    ):
        assert (await gateway.post(body, headers=headers, key=key)).status_code == 200
        await gateway.settle()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:50],
        lambda _: b"Dear diary,\n" * 999,
        lambda data: data.replace(b"CREATE TABLE leases", b"CREATE \xc0\nBLE leases"),
    ],
    ids=["half", "a stump", "no database", "a garbled schema"],
)
async def test_a_file_that_cannot_be_opened_is_named_and_left_alone(full, file, spoil):
    file.write_bytes(spoilt := spoil(file.read_bytes()))
    for words in (["stats"], ["migrate"], ["keys", "list"], ["doctor"]):
        said = await error_of(file.parent, *words)
        assert f"{file} is damaged" in said and "backup" in said
    assert file.read_bytes() == spoilt


async def test_a_command_never_passes_a_damaged_table_off_as_empty(full, file):
    damage(file, "summaries", "host_health")
    for words in (["summary", "list"], ["summary", "show", "bees"], ["hosts"], ["doctor"]):
        assert f"{file} is damaged" in await error_of(file.parent, *words)


async def test_with_every_table_damaged_but_the_secret_requests_are_answered(
    full, file, start_runtime, cleanup, caplog
):
    await start_and_stop(file.parent, master_key=make.MASTER_KEY)
    with closing(sqlite3.connect(file)) as sql:
        tables = {name for (name,) in sql.execute("SELECT tbl_name FROM sqlite_master")}
    damage(file, *tables - {"root_secrets", "alembic_version"})
    gateway = await make.start(start_runtime, cleanup, make.NOW + 150)

    await ask_of_everything(gateway, "sk-anyone")

    assert (await gateway.post(messages_body(), key=KNOWN["revoked"])).status_code == 503
    ready = await gateway.http.get("/readyz")
    assert (ready.status_code, ready.text) == (200, "degraded: the database is damaged\n")
    assert [*file.parent.glob("usage-spool/*.usage")]
    assert f"{file} is damaged" in caplog.text and "Traceback" not in caplog.text


async def test_a_gateway_that_can_check_no_key_is_not_ready(file, start_gateway):
    key = await start_and_stop(file.parent, master_key=MASTER_KEY)
    damage(file, "credentials")
    gateway = await start_gateway(require_keys=True)

    refused = await gateway.post(messages_body(), key=key)

    assert refused.status_code == 503 and str(file) not in refused.text and not gateway.provider.received
    assert (await gateway.http.get("/readyz")).status_code == 503


async def test_records_that_no_longer_decrypt_cost_only_themselves(
    full, file, start_runtime, cleanup, caplog
):
    (daily := file.with_name("gateway-bp2-daily.txt")).write_text(make.DAILY)
    with closing(sqlite3.connect(file)) as sql, sql:
        for table in ("conversations", "habits", "pool_seats", "bound_notes", "daily_versions", "answers"):
            sql.execute(f"UPDATE {table} SET sealed = zeroblob(5 + 40 * (rowid % 2))")
        sql.execute("UPDATE summaries SET sealed = x'00' WHERE key = ?", [KNOWN["summaries"]["boats"]])
    gateway = await make.start(start_runtime, cleanup, make.NOW + 150)

    await ask_of_everything(gateway, KNOWN["key"])

    sent = gateway.provider.received[0].raw.decode()
    assert make.CORRECTION in sent and make.DAILY in sent and daily.read_text() == make.DAILY
    assert "no longer decrypts" in caplog.text and "Traceback" not in caplog.text


async def test_usage_waits_while_the_file_is_away(file, start_gateway):
    gateway = await start_gateway()
    file.rename(away := file.with_name("away"))
    assert (await gateway.post(messages_body())).status_code == 200
    await gateway.settle()
    assert not file.exists() and "degraded" in (await gateway.http.get("/readyz")).text

    away.rename(file)
    await gateway.settle()
    assert (await gateway.totals())["requests"] == 1


async def test_a_missing_file_is_named_and_its_journal_is_never_discarded(file, caplog):
    await start_and_stop(file.parent)
    file.unlink()
    (journal := file.with_name("warmline.db-wal")).write_bytes(RUBBISH)
    with pytest.raises(DatabaseDown, match="-wal file holds data"):
        await start_and_stop(file.parent)

    journal.unlink()
    await start_and_stop(file.parent)
    assert f"{file} is missing" in caplog.text


@pytest.mark.parametrize("content", [None, b"", b"another key " * 4, RUBBISH[:40]])
async def test_a_lost_empty_or_wrong_master_key_is_named_and_never_replaced(tmp_path, content):
    await start_and_stop(tmp_path)
    right = (path := tmp_path / "master.key").read_bytes()
    path.unlink() if content is None else path.write_bytes(content)

    said = await error_of(tmp_path, "keys", "list", master=None)

    assert str(path) in said and "restore" in said
    assert (path.read_bytes() if path.exists() else None) == content
    path.write_bytes(right)
    assert await start_and_stop(tmp_path)


async def test_an_empty_master_key_protects_no_new_database(tmp_path):
    (tmp_path / "master.key").touch()
    with pytest.raises(Misconfigured, match="is empty"):
        await start_and_stop(tmp_path)
