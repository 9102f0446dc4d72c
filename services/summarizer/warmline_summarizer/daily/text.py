"""Today's BP2. Its versions live in SQL, and each replica's file is their import and export."""

import asyncio
import logging
from typing import Any

import sqlalchemy as sa

from warmline.errors import Unavailable
from warmline.runtime import Runtime
from warmline.storage.database import DatabaseDown, metadata
from warmline.v1.summarizer_pb2 import ModelCall
from warmline_summarizer.daily.file import DailyFile, digest_of

log = logging.getLogger(__name__)

_OWNER = "daily content"  # It is shared, so it is sealed under a name of its own.
_SYNC_SECONDS = 2.0
_VERSIONS_KEPT = 400
_MOST_UNREPORTED = 100

versions = sa.Table(
    "daily_versions",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("digest", sa.String, nullable=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("inputs", sa.String),  # A hash of what a refresh read; NULL for a hand edit.
    sa.Column("model_call", sa.LargeBinary),  # Kept for a gateway to report, if the command line made it.
    sqlite_autoincrement=True,
)
newest_versions = versions.select().order_by(versions.c.id.desc())


class DailyText:
    def __init__(self, runtime: Runtime) -> None:
        self.text = ""
        self.unreported: list[ModelCall] = []
        self._runtime = runtime
        self._file = DailyFile(runtime.settings.data_dir)
        self._stamp: tuple[int, ...] | None = None
        self._in_file: str | None = None  # None: it cannot be read, and so is left alone.
        self._version, self._stored = 0, ""  # The newest in SQL.
        self._settled = False
        self._lock = asyncio.Lock()
        runtime.every(_SYNC_SECONDS, self.sync)

    async def current(self) -> str:
        if self._file.stamp() != self._stamp:
            await self.sync()
        return self.text

    async def sync(self) -> None:
        """Import a hand edit, or export a newer version. Without the database, the file serves."""
        async with self._lock:
            stamp = self._file.stamp()
            try:
                await self._sync(stamp)
            except DatabaseDown:
                if self._in_file is not None and (not self._version or self._is_edited(self._in_file)):
                    self.text = self._in_file
            except OSError as error:
                log.warning("The daily file cannot be written: %s", error)
            self._stamp = stamp

    async def publish(self, text: str, inputs: str, call: ModelCall | None) -> None:
        await self.sync()  # A hand edit is saved before it is replaced.
        await self._insert(text, inputs=inputs, model_call=call and call.SerializeToString())
        await self.sync()

    def opened(self, version: sa.Row[Any]) -> str:
        """For a damaged version, the file stands in."""
        plain = self._runtime.vault.open_if_intact(_OWNER, version.sealed)
        return (self._in_file or self.text) if plain is None else plain.decode()

    def report(self, calls: list[ModelCall]) -> None:
        self.unreported = [*self.unreported, *calls][-_MOST_UNREPORTED:]

    def take_unreported(self) -> list[ModelCall]:
        calls, self.unreported = self.unreported, []
        return calls

    async def _sync(self, stamp: tuple[int, ...]) -> None:
        if stamp != self._stamp:
            self._in_file, self._settled = self._read(), False
        later = newest_versions.where(versions.c.id > self._version).limit(1)
        if newest := await self._runtime.database.run_briefly(lambda sql: sql.execute(later).first()):
            self._version, self._settled = newest.id, False
            self._stored = self.text = self.opened(newest)
            self.report([ModelCall.FromString(newest.model_call)] if newest.model_call else [])
        if self._settled or (in_file := self._in_file) is None:
            return
        self.text = self._stored
        if in_file != self.text and await self._is_new(in_file):
            self._version = await self._insert(in_file)
            self._stored = self.text = in_file
        self._settled = True
        if in_file != self.text:
            await asyncio.to_thread(self._file.export, self.text, stamp)
        elif stamp or self._version:
            await asyncio.to_thread(self._file.note, in_file)

    def _read(self) -> str | None:
        try:
            return self._file.read()
        except Unavailable as error:
            log.warning("The daily file is ignored: %s", error)
            return None

    def _is_edited(self, in_file: str) -> bool:
        return self._file.last_seen() not in ("", digest_of(in_file))

    async def _is_new(self, in_file: str) -> bool:
        """Whether the file holds an edit, rather than what a replica or an image was left with."""
        if self._file.last_seen() and self._version:
            return self._is_edited(in_file)
        same = sa.select(versions.c.id).where(versions.c.digest == digest_of(in_file))
        return bool(in_file) and not await self._runtime.database.run_briefly(lambda sql: sql.scalar(same))

    async def _insert(self, text: str, **columns: object) -> int:
        sealed = self._runtime.vault.seal(_OWNER, text.encode())
        row = {"created_at": self._runtime.clock.now(), "digest": digest_of(text), "sealed": sealed} | columns

        def insert(sql: sa.Connection) -> int:
            version: int = sql.execute(versions.insert().values(row).returning(versions.c.id)).scalar_one()
            sql.execute(versions.delete().where(versions.c.id <= version - _VERSIONS_KEPT))
            return version

        return await self._runtime.database.run_briefly(insert)
