"""The notes that thinking is bound to, encrypted, by the signature of that thinking."""

import contextlib
from collections.abc import Mapping, Sequence
from hashlib import sha256

import msgspec
import sqlalchemy as sa

from warmline.prompt.notes import Note
from warmline.runtime import Runtime
from warmline.storage.database import DatabaseDown, metadata

_RETENTION_SECONDS = 30 * 86_400
_MOST_REPLIES = 10_000
_decode = msgspec.msgpack.Decoder(list[Note]).decode

bound_notes = sa.Table(
    "bound_notes",
    metadata,
    sa.Column("tenant", sa.String, primary_key=True),
    sa.Column("signature", sa.String, primary_key=True),
    sa.Column("session", sa.String, nullable=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False, index=True),
)


class NoteStore:
    """With the database away, notes count as lost, and the thinking that needs them is dropped."""

    def __init__(self, runtime: Runtime) -> None:
        self._database, self._vault, self._clock = runtime.database, runtime.vault, runtime.clock
        runtime.sweep_every(600, self._sweep)

    async def load(self, tenant: str, signatures: Mapping[int, str]) -> dict[int, list[Note]]:
        replies = {_key(signature): index for index, signature in list(signatures.items())[-_MOST_REPLIES:]}
        theirs = (bound_notes.c.tenant == tenant) & bound_notes.c.signature.in_(replies)
        now = self._clock.now()

        def load_and_renew(connection: sa.Connection) -> Sequence[sa.Row[str, bytes, float]]:
            columns = sa.select(bound_notes.c.signature, bound_notes.c.sealed, bound_notes.c.expires_at)
            rows = connection.execute(columns.where(theirs)).all()
            if any(row.expires_at < now + _RETENTION_SECONDS / 2 for row in rows):
                connection.execute(
                    bound_notes.update().where(theirs).values(expires_at=now + _RETENTION_SECONDS)
                )
            return rows

        try:
            rows = await self._database.run_briefly(load_and_renew)
        except DatabaseDown:
            return {}
        return {replies[row.signature]: _decode(self._vault.open(tenant, row.sealed)) for row in rows}

    async def save(self, tenant: str, session: str, signature: str, notes: list[Note]) -> None:
        row = {
            "tenant": tenant,
            "signature": _key(signature),
            "session": session,
            "sealed": self._vault.seal(tenant, msgspec.msgpack.encode(notes)),
            "expires_at": self._clock.now() + _RETENTION_SECONDS,
        }
        insert = self._database.insert(bound_notes).on_conflict_do_nothing()
        with contextlib.suppress(DatabaseDown):
            await self._database.run_briefly(lambda connection: connection.execute(insert, row))

    async def erase(self, tenant: str, session: str) -> int:
        erase = bound_notes.delete().where(bound_notes.c.tenant == tenant)
        if session:
            erase = erase.where(bound_notes.c.session == session)
        return await self._database.run(lambda connection: connection.execute(erase).rowcount)

    async def _sweep(self) -> None:
        expired = bound_notes.delete().where(bound_notes.c.expires_at <= self._clock.now())
        await self._database.run(lambda connection: connection.execute(expired))


def _key(signature: str) -> str:
    return sha256(signature.encode()).hexdigest()
