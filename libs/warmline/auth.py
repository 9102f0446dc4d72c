"""Who is calling. A tenant only ever comes from here, never from a request's fields."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from warmline.bounds import CountedCache
from warmline.errors import NotFound, Unauthenticated
from warmline.settings import Settings
from warmline.storage.database import Database, DatabaseDown, metadata
from warmline.storage.erasures import NOW, Erasures, Scope
from warmline.storage.vault import Vault

GATEWAY_KEY_PREFIX = "wl-"
LOCAL_TENANT = "local"
CREDENTIAL_HEADERS = ("x-warmline-key", "x-api-key", "authorization", "x-goog-api-key")

_RIGHTS = ("may_use_configured_keys", "is_operator", "is_service")
_RECHECK_SECONDS = 2.0  # How long a revoked key can still work.
_OUTAGE_GRACE_SECONDS = 3600

credentials = sa.Table(
    "credentials",
    metadata,
    sa.Column("digest", sa.String, primary_key=True),
    sa.Column("tenant", sa.String, nullable=False),
    sa.Column("key_id", sa.String),  # A gateway key's first characters; NULL for a moved provider key.
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
)


@dataclass(frozen=True, slots=True, repr=False)
class Caller(Scope):
    provider_key: str = ""  # The caller's own, passed through.
    may_use_configured_keys: bool = False
    is_operator: bool = False  # The single local user, or the command line: may see every tenant.
    is_service: bool = False  # Another Warmline service, acting for the tenant.

    def through_service(self) -> "Caller":
        """As the router acts for this caller, towards the other services."""
        return Caller(self.tenant, is_operator=self.is_operator, is_service=True, generation=self.generation)


class Gate:
    def __init__(self, settings: Settings, database: Database, vault: Vault, erasures: Erasures) -> None:
        self._settings, self._database, self._vault, self._erasures = settings, database, vault, erasures
        self._service_token = vault.digest("service token", "").hex()
        self._checked = CountedCache[str, tuple[float, str]]("verified_keys", 20_000, _OUTAGE_GRACE_SECONDS)
        self._checking: dict[str, asyncio.Task[str]] = {}

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        """`headers` are HTTP headers or gRPC metadata, with lower-case names."""
        keys = [key for name in CREDENTIAL_HEADERS if (key := _without_scheme(headers.get(name, "")))]
        gateway_key = next((key for key in keys if key.startswith(GATEWAY_KEY_PREFIX)), "")
        provider_key = next((key for key in keys if not key.startswith(GATEWAY_KEY_PREFIX)), "")
        is_open, generation = not self._settings.needs_keys, await self._erasures.catch_up()
        if gateway_key or (provider_key and (is_open or self._settings.allow_provider_keys)):
            tenant = await self.tenant_of(gateway_key or provider_key)
            return Caller(tenant, provider_key, is_open or bool(gateway_key), generation=generation)
        if not is_open:
            raise Unauthenticated("a gateway key is required; create one with `warmline keys create`")
        is_alone = await self._has_one_user()
        return Caller(LOCAL_TENANT, may_use_configured_keys=True, is_operator=is_alone, generation=generation)

    async def identify_rpc(self, metadata: Mapping[str, str]) -> Caller:
        if (token := metadata.get("x-warmline-service-token")) is None:
            return await self.identify(metadata)
        if not hmac.compare_digest(token.encode(), self._service_token.encode()):
            raise Unauthenticated("the service token is wrong")
        generation = await self._erasures.catch_up(int(metadata.get("x-warmline-generation", NOW)))
        rights = dict.fromkeys(
            set(metadata.get("x-warmline-rights", "is_service").split()) & set(_RIGHTS), True
        )
        key = metadata.get("x-api-key", "")
        return Caller(metadata.get("x-warmline-tenant", ""), key, generation=generation, **rights)

    def on_behalf_of(self, caller: Caller) -> tuple[tuple[str, str], ...]:
        """The metadata of a call to another service, which gives it the caller's rights and no more."""
        return (
            ("x-warmline-service-token", self._service_token),
            ("x-warmline-tenant", caller.tenant),
            ("x-warmline-generation", str(caller.generation)),
            ("x-warmline-rights", " ".join(right for right in _RIGHTS if getattr(caller, right)) or "none"),
            ("x-api-key", caller.provider_key),
        )

    async def can_admit(self) -> bool:
        """False if every call needs a gateway key, and none can be checked."""
        if not self._settings.needs_keys or self._settings.allow_provider_keys or self._checked:
            return True
        one = credentials.select().order_by(credentials.c.digest).limit(1)
        try:
            await self._database.run_briefly(lambda connection: connection.execute(one).all())
        except DatabaseDown:
            return False
        return True

    async def create_key(self, tenant: str) -> str:
        key = GATEWAY_KEY_PREFIX + secrets.token_hex(24)
        row = {"digest": self._digest(key), "tenant": tenant, "key_id": key[:11], "created_at": time.time()}
        await self._database.run(lambda connection: connection.execute(credentials.insert(), row))
        return key

    async def list_keys(self) -> Sequence[sa.Row[Any]]:
        keys = (
            credentials.select().where(credentials.c.key_id.is_not(None)).order_by(credentials.c.created_at)
        )
        return await self._database.run(lambda connection: connection.execute(keys).all())

    async def revoke_key(self, key_id: str) -> None:
        revoke = (
            credentials.update().where(credentials.c.key_id == key_id[:11]).values(revoked_at=time.time())
        )
        if not await self._database.run(lambda connection: connection.execute(revoke).rowcount):
            raise NotFound("no gateway key has that id")

    async def move_tenant(self, tenant: str, provider_key: str) -> None:
        """Make a new provider key stand for an existing tenant."""
        move = (
            self._database.insert(credentials)
            .values(digest=self._digest(provider_key), tenant=tenant, created_at=time.time())
            .on_conflict_do_update(index_elements=["digest"], set_={"tenant": tenant})
        )
        await self._database.run(lambda connection: connection.execute(move))

    async def tenant_of(self, key: str) -> str:
        digest = self._digest(key)
        checked_at, tenant = self._checked.get(digest, (-_RECHECK_SECONDS, ""))
        if time.monotonic() - checked_at < _RECHECK_SECONDS:
            return tenant
        if (check := self._checking.get(digest)) is None:  # Requests that come together share one query.
            check = self._checking[digest] = asyncio.create_task(self._check(key, digest, tenant))
            check.add_done_callback(lambda _: self._checking.pop(digest))
        return await asyncio.shield(check)

    async def _check(self, key: str, digest: str, tenant: str) -> str:
        """`tenant` is what the previous check found, if anything."""
        unlisted = "" if key.startswith(GATEWAY_KEY_PREFIX) else f"key-{digest[:20]}"
        listed = sa.select(credentials.c.tenant).where(
            credentials.c.digest == digest, credentials.c.revoked_at.is_(None)
        )
        run = self._database.run_briefly if tenant or unlisted else self._database.run_patiently
        try:
            found: str | None = await run(lambda connection: connection.scalar(listed))
        except DatabaseDown:
            if tenant or unlisted:
                return tenant or unlisted
            raise
        if not (tenant := found or unlisted):
            self._checked.pop(digest, None)
            raise Unauthenticated("this gateway key is unknown or revoked")
        self._checked[digest] = (time.monotonic(), tenant)
        return tenant

    async def _has_one_user(self) -> bool:
        """Once gateway keys exist, other people use this gateway, and nobody sees all without a key."""
        checked_at, key_id = self._checked.get("any key", (-_RECHECK_SECONDS, "unknown"))
        if time.monotonic() - checked_at >= _RECHECK_SECONDS:
            any_key = sa.select(sa.func.max(credentials.c.key_id))
            try:
                key_id = await self._database.run_briefly(lambda connection: connection.scalar(any_key)) or ""
            except DatabaseDown:
                return False
            self._checked["any key"] = (time.monotonic(), key_id)
        return not key_id

    def _digest(self, key: str) -> str:
        return self._vault.digest("credential", key).hex()


def _without_scheme(value: str) -> str:
    return (value[6:] if value[:6].lower() == "bearer" else value).strip()
