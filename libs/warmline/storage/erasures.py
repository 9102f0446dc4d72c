"""Tells every router, through SQL, what it must no longer hold. Nothing calls a router back."""

import time

import msgspec
import sqlalchemy as sa

from warmline.runtime import Runtime
from warmline.storage.database import metadata

erasure_notices = sa.Table(
    "erasure_notices",
    metadata,
    sa.Column("sealed", sa.LargeBinary, primary_key=True),
    sa.Column("posted_at", sa.Double, nullable=False, index=True),
)


class Notice(msgspec.Struct, frozen=True, array_like=True):
    """Names a tenant, or a session of one, or else summaries."""

    tenant: str = ""
    session: str = ""
    summaries: frozenset[str] = frozenset()

    def seal(self, runtime: Runtime) -> bytes:
        return runtime.vault.seal("erasure", msgspec.msgpack.encode(self))

    @staticmethod
    def open(runtime: Runtime, sealed: bytes) -> "Notice":
        return msgspec.msgpack.decode(runtime.vault.open("erasure", sealed), type=Notice)


async def post(runtime: Runtime, sealed: bytes) -> None:
    insert = erasure_notices.insert().values(sealed=sealed, posted_at=time.time())
    await runtime.database.run(lambda connection: connection.execute(insert))
