"""SQLite or PostgreSQL, used from worker threads so that the event loop never waits on it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from warmline.errors import Misconfigured, Unavailable
from warmline.settings import Settings

T = TypeVar("T")

log = logging.getLogger(__name__)
metadata = sa.MetaData()

_THREADS = 4
_MOST_WAITING = 2000
_PATIENCE_SECONDS = 1.0
_REST_SECONDS = 2.0


class DatabaseDown(Unavailable):
    pass


class Database:
    def __init__(self, settings: Settings) -> None:
        self.engine = _create_engine(settings)
        self.is_postgres = self.engine.dialect.name == "postgresql"
        self._threads = ThreadPoolExecutor(_THREADS, "database")
        self._waiting = 0
        self._resting_until = 0.0

    async def run(self, work: Callable[[sa.Connection], T]) -> T:
        """Do `work` in one transaction."""
        if self._waiting >= _MOST_WAITING:
            raise DatabaseDown("the database is too far behind")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._transact, work)
        finally:
            self._waiting -= 1

    async def run_briefly(self, work: Callable[[sa.Connection], T]) -> T:
        """`run` for the request path. Once the database fails or stalls, calls fail at once for a while."""
        if time.monotonic() < self._resting_until:
            raise DatabaseDown("the database is not answering")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self.run(work)
        except (TimeoutError, DatabaseDown) as error:
            if time.monotonic() >= self._resting_until:
                log.warning("Going on without the database: %s", str(error) or "it is not answering")
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise DatabaseDown("the database is not answering") from error

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that offers `on_conflict_do_update` and `on_conflict_do_nothing`."""
        if not self.is_postgres:
            return sqlite.insert(table)
        from sqlalchemy.dialects import postgresql  # Slow to import.

        return postgresql.insert(table)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.engine.dispose()

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        try:
            with self.engine.begin() as connection:
                return work(connection)
        except (sa.exc.OperationalError, sa.exc.InterfaceError) as error:
            raise DatabaseDown(f"the database failed: {error.orig}") from error


def _create_engine(settings: Settings) -> sa.Engine:
    try:
        if settings.database_url is None:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            url = sa.URL.create("sqlite", database=str(settings.data_dir / "warmline.db"))
        else:
            url = sa.make_url(settings.database_url.get_secret_value())
        if url.get_backend_name() == "sqlite":
            engine = sa.create_engine(url, connect_args={"timeout": 10}, hide_parameters=True)
            sa.event.listen(engine, "connect", _tune_sqlite)
            return engine
        if url.get_backend_name() not in ("postgres", "postgresql"):
            raise Misconfigured("database_url: only sqlite:// and postgresql:// are supported")
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": 5, "tcp_user_timeout": 15_000},
            pool_pre_ping=True,
            hide_parameters=True,
        )
    except OSError as error:
        raise Misconfigured(f"data_dir: {error}") from None
    except (sa.exc.ArgumentError, ValueError):
        raise Misconfigured("database_url: not a database URL") from None
    except ImportError:
        raise Misconfigured("database_url: PostgreSQL needs the `postgres` extra") from None


def _tune_sqlite(connection: Any, _record: object) -> None:
    # secure_delete: what a user erases must not linger in free pages.
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON")
