"""Where sealed batches of usage wait while stats is away."""

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from warmline.storage.database import Database, metadata

_GROUP_BYTES = 256 << 10
_DISK_BLOCK = 4096

usage_spool = sa.Table(
    "usage_spool",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
)


class FolderSpool:
    """A folder with a file for each batch, so that processes can share it and a crash damages none."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self._folder, self._limit, self._size = folder, megabytes << 20, 0

    def add(self, data: bytes) -> bool:
        if self._size + len(data) > self._limit:
            return False
        draft = self._folder / f"{_new_name()}.draft"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.rename(draft.with_suffix(".usage"))
        except OSError:
            with suppress(OSError):
                draft.unlink()
            return False
        self._size += max(len(data), _DISK_BLOCK)
        return True

    def groups(self) -> list[list[Path]]:
        """Every file, oldest first, in groups that fit one call."""
        groups: dict[int, list[Path]] = {}
        size = 0
        for path in sorted(self._folder.glob("*.usage")):
            with suppress(FileNotFoundError):
                size += max(path.stat().st_size, _DISK_BLOCK)
                groups.setdefault(size // _GROUP_BYTES, []).append(path)
        self._size = size
        return list(groups.values())

    def remove(self, paths: list[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)


class SharedSpool:
    """A table, for batches whose folder may go with its pod. Any router delivers them."""

    def __init__(self, database: Database, megabytes: int) -> None:
        self._database, self._limit = database, megabytes << 20

    async def add(self, sealed: bytes) -> bool:
        size = sa.select(sa.func.sum(sa.func.length(usage_spool.c.sealed)))
        insert = usage_spool.insert().values(name=_new_name(), sealed=sealed)

        def add(connection: sa.Connection) -> bool:
            if has_room := (connection.scalar(size) or 0) + len(sealed) <= self._limit:
                connection.execute(insert)
            return has_room

        return await self._database.run_briefly(add)

    async def deliver(self, send: Callable[[bytes], Awaitable[bool]]) -> bool:
        """Says whether the table is now empty."""
        oldest = usage_spool.select().order_by(usage_spool.c.name).limit(1)
        while row := await self._database.run_briefly(lambda connection: connection.execute(oldest).first()):
            if not await send(row.sealed):
                return False
            sent = usage_spool.delete().filter_by(name=row.name)
            await self._database.run_briefly(partial(sa.Connection.execute, statement=sent))
        return True


def _new_name() -> str:
    return f"{time.time_ns()}-{os.urandom(4).hex()}"
