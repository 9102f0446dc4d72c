"""Carries usage to stats, off the request path. A batch may be sent twice: stats counts each id once."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from warmline.auth import Caller
from warmline.errors import InvalidRequest
from warmline.rpc.clients import StatsClient
from warmline.runtime import Runtime
from warmline.v1.stats_pb2 import RecordUsageRequest, UsageRecord
from warmline_router.peers import Peer
from warmline_router.reporting.metrics import OVERFLOW

log = logging.getLogger(__name__)

# Together, these two bound what a crash can lose.
_BATCH_SECONDS = 0.125
_PATIENCE_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_MOST_PENDING = 20_000
_RESEND_BYTES = 256 << 10
_DISK_BLOCK = 4096
_ROUTER = Caller("", is_service=True)


class Outbox:
    def __init__(self, runtime: Runtime, stats: Peer[StatsClient]) -> None:
        self._runtime, self._stats = runtime, stats
        self._pending: list[UsageRecord] = []
        self._spool = _Spool(
            runtime.settings.data_dir / "usage-spool", runtime.settings.router.spool_megabytes
        )
        self._sending, self._resending = asyncio.Lock(), asyncio.Lock()
        runtime.every(_RETRY_SECONDS, self._resend)
        runtime.at_close(self._resend_a_last_time)
        runtime.every(_BATCH_SECONDS, self._send_pending, also_at_close=True)

    def add(self, record: UsageRecord) -> None:
        if len(self._pending) < _MOST_PENDING:
            self._pending.append(record)
        else:
            OVERFLOW.labels("usage").inc()

    async def flush(self) -> bool:
        """Says whether stats now has everything."""
        await self._send_pending()
        return await self._resend()

    async def _send_pending(self) -> None:
        async with self._sending:  # So that `flush` also waits for a batch that is on its way.
            if self._pending:
                await self._send_or_spool()

    async def _send_or_spool(self) -> None:
        batch, self._pending = RecordUsageRequest(records=self._pending), []
        sending, is_spooled = asyncio.create_task(self._send(batch)), False
        try:
            await asyncio.wait([sending], timeout=_PATIENCE_SECONDS)
        finally:
            if not (sending.done() and sending.result()):
                is_spooled = self._spool.add(self._runtime.vault.seal("usage", batch.SerializeToString()))
                self._runtime.spawn(asyncio.wait([sending]))  # Left to end, so that a stall is noticed.
        if not is_spooled and not await sending:  # The disk is full, so memory is all that is left.
            records = [*batch.records, *self._pending]
            self._pending = records[:_MOST_PENDING]
            OVERFLOW.labels("usage").inc(len(records) - len(self._pending))

    async def _resend(self) -> bool:
        async with self._resending:
            for paths in await asyncio.to_thread(self._spool.groups):
                if not await self._send(await asyncio.to_thread(self._read, paths)):
                    return False
                await asyncio.to_thread(self._spool.remove, paths)
        return not self._pending

    async def _resend_a_last_time(self) -> None:
        """The folder may go with the pod, so even a stats that has just stalled is tried."""
        self._stats.end_rest()
        await self._resend()

    def _read(self, paths: list[Path]) -> RecordUsageRequest:
        batch = RecordUsageRequest()
        for path in paths:
            with suppress(FileNotFoundError):  # Sent by another process.
                if (plain := self._runtime.vault.open_if_intact("usage", path.read_bytes())) is None:
                    path.rename(path.with_suffix(".unreadable"))  # It may belong to a database that is away.
                else:
                    batch.MergeFromString(plain)
        return batch

    async def _send(self, batch: RecordUsageRequest) -> bool:
        try:
            await self._stats.call(
                self._stats.service.record_usage, batch, _ROUTER, size=10 * batch.ByteSize()
            )
        except InvalidRequest as error:  # Sending it again would only hold up the rest.
            log.error("Stats refused %d usage records: %s", len(batch.records), error)
        except Exception as error:
            self._stats.note_failure(error)
            return False
        return True


class _Spool:
    """A folder with a file for each batch, so that processes can share it and a crash damages none."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self._folder, self._limit, self._size = folder, megabytes << 20, 0

    def add(self, data: bytes) -> bool:
        if self._size + len(data) > self._limit:
            return False
        draft = self._folder / f"{time.time_ns()}-{os.urandom(4).hex()}.draft"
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
                groups.setdefault(size // _RESEND_BYTES, []).append(path)
        self._size = size
        return list(groups.values())

    def remove(self, paths: list[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
