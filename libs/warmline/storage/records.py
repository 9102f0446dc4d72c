"""Small per-tenant records that are read from memory and kept, encrypted, in SQL.

A request never waits for a write, and keeps working on what is in memory while the database is away.
Every write gives its row a higher id, so one query brings in all that other processes have changed.
The last writer wins, and a crash loses up to a second: keep here only what can be learned again.
"""

import asyncio
import contextlib
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec
import sqlalchemy as sa

from warmline.bounds import EVICTED
from warmline.runtime import Runtime
from warmline.settings import Settings
from warmline.storage.database import DatabaseDown, metadata

T = TypeVar("T")
_Rows = Sequence[sa.Row[*tuple[Any, ...]]]

_SYNC_SECONDS = 1.0
_WORKER_SYNC_SECONDS = 0.2
_SWEEP_SECONDS = 600
_TOMBSTONE_SECONDS = 86_400
_KEYS_PER_ANCHOR = 8
_ROWS_AT_ONCE = 500  # Keeps each query short, and each turn of the event loop.
_FULL_TENANTS = 100  # SQL has room for this many.


def records_table(name: str) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("tenant", sa.String, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("sealed", sa.LargeBinary),  # NULL tells other processes that the record was deleted.
        sa.Column("writer", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False, index=True),
        sa.UniqueConstraint("tenant", "key"),
        sa.Index(f"ix_{name}_changes", "tenant", "id"),
        sqlite_autoincrement=True,
    )


def _lag(settings: Settings) -> float:
    """How far behind other processes this one may be. Between workers, less than a model takes to answer."""
    if settings.database_url is not None:
        return 0
    return _WORKER_SYNC_SECONDS if settings.workers > 1 else _SYNC_SECONDS


class _Held(msgspec.Struct, Generic[T], gc=False):
    value: T
    expires_at: float
    anchors: Sequence[int]


class TenantRecords(Generic[T]):
    """One tenant's records, oldest first."""

    def __init__(self, store: "Records[T]", tenant: str) -> None:
        self.tenant = tenant
        self.writer = secrets.randbits(31)
        self.last_row = 0
        self.is_loaded = True
        self.loading = asyncio.Lock()
        self.next_load: asyncio.Task[None] | None = None
        self.synced_at = -_SYNC_SECONDS
        self.held: OrderedDict[str, _Held[T]] = OrderedDict()
        self._keys_by_anchor: dict[int, tuple[str, ...]] = {}
        self._store = store

    def get(self, key: str) -> T | None:
        held = self.held.get(key)
        return held.value if held and held.expires_at > self._store.now() else None

    def find(self, anchor: int) -> Sequence[str]:
        """The keys of the latest few records that have this anchor."""
        return self._keys_by_anchor.get(anchor, ())

    def items(self) -> list[tuple[str, T]]:
        return [(key, value) for key in self.held if (value := self.get(key)) is not None]

    def put(self, key: str, value: T, expires_at: float) -> None:
        self.hold(key, value, expires_at)
        self._store.changed(self, key)
        if len(self.held) > self._store.limit:
            EVICTED.labels(self._store.table.name).inc()
            self.delete(next(iter(self.held)))

    def revise(self, key: str, value: T) -> None:
        """A quicker `put`, for a held record whose anchors and expiry stay as they are."""
        self.held[key].value = value
        self._store.changed(self, key)

    def delete(self, key: str) -> None:
        self.drop(key)
        self._store.changed(self, key)

    def hold(self, key: str, value: T, expires_at: float) -> None:
        self.drop(key)
        anchors, index = tuple(self._store.anchors_of(value)), self._keys_by_anchor
        self.held[key] = _Held(value, expires_at, anchors)
        self._store.size += self.is_loaded
        for anchor in anchors:
            index[anchor] = (key, *index.get(anchor, ())[: _KEYS_PER_ANCHOR - 1])

    def drop(self, key: str) -> None:
        if (held := self.held.pop(key, None)) is None:
            return
        self._store.size -= self.is_loaded
        for anchor in held.anchors:
            if others := tuple([each for each in self._keys_by_anchor.pop(anchor, ()) if each != key]):
                self._keys_by_anchor[anchor] = others


class Records(Generic[T]):
    """`limit` bounds each tenant's records. Multiples of it bound memory, unsaved changes and the table."""

    def __init__(
        self,
        runtime: Runtime,
        table: sa.Table,
        record: type[T],
        *,
        limit: int,
        anchors_of: Callable[[T], Iterable[int]] = lambda _: (),
    ) -> None:
        self.table, self.limit, self.anchors_of, self.now = table, limit, anchors_of, runtime.clock.now
        self.size = 0
        self._runtime = runtime
        self._lag = _lag(runtime.settings)
        self._decode = msgspec.msgpack.Decoder(record).decode
        self._tenants: OrderedDict[str, TenantRecords[T]] = OrderedDict()
        self._unsaved: dict[tuple[str, str], TenantRecords[T]] = {}
        self._saving: dict[tuple[str, str], TenantRecords[T]] = {}
        self._save_lock = asyncio.Lock()
        self._changes = (
            sa.select(table.c.id, table.c.key, table.c.writer, table.c.expires_at)
            .add_columns(sa.case((table.c.writer != sa.bindparam("writer"), table.c.sealed)))
            .where(table.c.tenant == sa.bindparam("tenant"), table.c.id > sa.bindparam("after"))
            .order_by(table.c.id)
            .limit(_ROWS_AT_ONCE)
        )
        runtime.every(self._lag or _SYNC_SECONDS, self.save, also_at_close=True)
        runtime.sweep_every(_SWEEP_SECONDS, self.sweep)

    async def of(self, tenant: str) -> TenantRecords[T]:
        """Up to date among replicas, and at most a second behind the command line. Never fails."""
        if (records := self._tenants.get(tenant)) is None:
            records = self._tenants[tenant] = TenantRecords(self, tenant)
        self._tenants.move_to_end(tenant)
        while self.size + len(self._tenants) > 2 * self.limit and len(self._tenants) > 1:
            self._unload(self._tenants.popitem(last=False)[1])
        if time.monotonic() - records.synced_at >= self._lag:
            records.next_load = records.next_load or asyncio.create_task(self._load_for_all(records))
            await asyncio.shield(records.next_load)
        return records

    async def erase(self, tenant: str, matches: Callable[[T], bool] = lambda _: True) -> int:
        """Delete a tenant's records for good. Raises if the database cannot confirm it."""
        records = await self.of(tenant)
        await self._load_changes(records, patiently=True)
        doomed = [key for key, held in records.held.items() if matches(held.value)]
        for key in doomed:
            records.delete(key)
        await self.save()
        return len(doomed)

    def changed(self, records: TenantRecords[T], key: str) -> None:
        if not self._lag and not self._unsaved:
            self._runtime.spawn(self.save())
        if len(self._unsaved) < 4 * self.limit or (records.tenant, key) in self._unsaved:
            self._unsaved[records.tenant, key] = records
        else:
            EVICTED.labels(f"{self.table.name}_unsaved").inc()

    async def save(self) -> None:
        async with self._save_lock:
            for _ in range(0, len(self._unsaved), _ROWS_AT_ONCE):
                await self._save_some()

    async def _save_some(self) -> None:
        self._saving = {key: self._unsaved.pop(key) for key in list(islice(self._unsaved, _ROWS_AT_ONCE))}
        try:
            rows = [self._row(records, key) for (_, key), records in self._saving.items()]
            await self._runtime.database.run(lambda connection: self._write(connection, rows))
        except BaseException:
            self._unsaved = self._saving | self._unsaved
            raise
        finally:
            self._saving = {}

    def _unload(self, records: TenantRecords[T]) -> None:
        """A request may still be using it, but it no longer counts."""
        self.size -= len(records.held)
        records.is_loaded = False
        EVICTED.labels(f"{self.table.name}_in_memory").inc(len(records.held))

    async def _load_for_all(self, records: TenantRecords[T]) -> None:
        """One query serves everyone who came while the previous one ran, so a slow database gets fewer."""
        async with records.loading:
            records.next_load = None
            with contextlib.suppress(DatabaseDown):
                await self._load_changes(records)

    async def _load_changes(self, records: TenantRecords[T], *, patiently: bool = False) -> None:
        def changes(sql: sa.Connection) -> _Rows:
            which = {"tenant": records.tenant, "after": records.last_row, "writer": records.writer}
            return sql.execute(self._changes, which).all()

        if records.last_row and records.synced_at > 0:  # Until the first load ends, everyone waits for it.
            records.synced_at = time.monotonic()
        run = self._runtime.database.run if patiently else self._runtime.database.run_briefly
        has_more = True
        while has_more:
            self._take_in(records, rows := await run(changes))
            has_more = len(rows) == _ROWS_AT_ONCE
        records.synced_at = time.monotonic()

    def _take_in(self, records: TenantRecords[T], rows: _Rows) -> None:
        for row_id, key, writer, expires_at, sealed in rows:
            if row_id <= records.last_row:
                continue
            records.last_row = row_id
            if (
                writer == records.writer
                or (records.tenant, key) in self._unsaved
                or (records.tenant, key) in self._saving
            ):
                continue
            records.drop(key)
            if sealed is not None:
                with contextlib.suppress(msgspec.DecodeError):  # Another release's shape: learn it again.
                    records.hold(
                        key, self._decode(self._runtime.vault.open(records.tenant, sealed)), expires_at
                    )

    def _row(self, records: TenantRecords[T], key: str) -> dict[str, Any]:
        row = {"tenant": records.tenant, "key": key, "writer": records.writer}
        if (held := records.held.get(key)) is None:
            return row | {"sealed": None, "expires_at": self.now() + _TOMBSTONE_SECONDS}
        sealed = self._runtime.vault.seal(records.tenant, msgspec.msgpack.encode(held.value))
        return row | {"sealed": sealed, "expires_at": held.expires_at}

    def _write(self, connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
        insert = self._runtime.database.insert(self.table)
        if self._runtime.database.is_postgres:
            # Writers take turns, so that ids become visible in order and no reader skips one.
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(self.table.name))))
            insert = insert.on_conflict_do_update(
                index_elements=["tenant", "key"], set_=dict(insert.excluded)
            )
        connection.execute(insert.prefix_with("OR REPLACE", dialect="sqlite"), rows)

    async def sweep(self) -> None:
        now = self.now()
        for records in list(self._tenants.values()):
            if records.held:  # An idle tenant must learn of deletions too, before their tombstones expire.
                await self._load_changes(records)
            for key in [key for key, held in records.held.items() if held.expires_at <= now]:
                records.drop(key)
        expired = self.table.delete().where(self.table.c.expires_at <= now)
        await self._runtime.database.run(lambda connection: connection.execute(expired))
        ids = sa.select(self.table.c.id).order_by(self.table.c.id.desc())
        first_too_many = ids.offset(_FULL_TENANTS * self.limit).limit(1).scalar_subquery()
        excess = self.table.delete().where(self.table.c.id <= first_too_many)
        count = await self._runtime.database.run(lambda connection: connection.execute(excess).rowcount)
        EVICTED.labels(self.table.name).inc(count)
