"""Who is calling. A tenant only ever comes from here, never from a request's fields."""

import asyncio
import hmac
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from warmline.auth.caller import (
    EVERYONE,
    LOCAL_TENANT,
    PROVIDER_KEY_TENANT_PREFIX,
    Allowance,
    Caller,
    caps_on,
)
from warmline.auth.keys import GATEWAY_KEY_PREFIX, Key, KeyStore, credentials
from warmline.bounds import CountedCache
from warmline.clock import Clock
from warmline.errors import Forbidden, Unauthenticated
from warmline.settings import Settings
from warmline.storage.database import Database, DatabaseDown
from warmline.storage.erasures import NOW, Erasures
from warmline.storage.vault import Vault

CREDENTIAL_HEADERS = ("x-warmline-key", "x-api-key", "authorization", "x-goog-api-key", "api-key")
# A proxy on this host connects from loopback, whoever its client is.
FORWARDING_HEADERS = frozenset(
    {
        *("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"),
        *("cf-connecting-ip", "true-client-ip", "x-envoy-external-address", "x-warmline-forwarded"),
    }
)

_RIGHTS = ("may_use_configured_keys", "is_operator", "is_service")
_RECHECK_SECONDS = 2.0  # How long a key can still work as it did before it was revoked or changed.
_OUTAGE_GRACE_SECONDS = 3600
_NO_KEY = "a gateway key is required; create one with `warmline keys create`"


class _Checked(NamedTuple):
    at: float
    key: Key
    allowance: Allowance | None  # The key's own.


class Gate(KeyStore):
    def __init__(self, database: Database, vault: Vault, erasures: Erasures, clock: Clock) -> None:
        super().__init__(database, vault)
        self._erasures, self._clock = erasures, clock
        self._service_token = vault.digest("service token", "").hex()
        self._checked = CountedCache[str, _Checked]("verified_keys", 20_000, _OUTAGE_GRACE_SECONDS)
        self._checking: dict[str, asyncio.Task[_Checked]] = {}
        self._counted_at, self._has_keys = -math.inf, True

    def configure(self, settings: Settings) -> None:
        self._settings, caps = settings, caps_on(EVERYONE, settings.daily_cap_usd, settings.monthly_cap_usd)
        self.total = Allowance(caps=caps) if caps else None  # What binds every call.

    def is_open_to(self, headers: Mapping[str, str]) -> bool:
        """Whether a call needs no gateway key."""
        return not self._settings.needs_keys and FORWARDING_HEADERS.isdisjoint(headers)

    async def identify(self, headers: Mapping[str, str], *, for_metrics: bool = False) -> Caller:
        """`headers` are HTTP headers or gRPC metadata, with lower-case names."""
        keys = [sent for name in CREDENTIAL_HEADERS if (sent := _without_scheme(headers.get(name, "")))]
        gateway_key = next((key for key in keys if key.startswith(GATEWAY_KEY_PREFIX)), "")
        provider_key = next((key for key in keys if not key.startswith(GATEWAY_KEY_PREFIX)), "")
        is_open = self.is_open_to(headers)
        generation = await self._erasures.catch_up()
        if gateway_key or (provider_key and (is_open or self._settings.allow_provider_keys)):
            _, key, allowance = await self._look_up(
                self._digest(gateway_key or provider_key), bool(gateway_key)
            )
            if key.terms.expires_at and key.has_expired(self._clock.now()):
                raise Unauthenticated("this gateway key has expired")
            if key.terms.access == "metrics" and not for_metrics:
                raise Forbidden("this key may only read /metrics")
            return Caller(
                key.tenant,
                provider_key,
                may_use_configured_keys=is_open or bool(gateway_key),
                is_operator=key.terms.access == "admin",
                allowance=self._with_total(allowance),
                credential=key.digest if gateway_key else "",
                generation=generation,
            )
        if not is_open:
            raise Unauthenticated(_NO_KEY if self._settings.needs_keys else f"through a proxy, {_NO_KEY}")
        is_alone = await self._has_one_user()
        return Caller(LOCAL_TENANT, "", True, is_alone, allowance=self.total, generation=generation)

    async def identify_rpc(self, metadata: Mapping[str, str]) -> Caller:
        if (token := metadata.get("x-warmline-service-token")) is None:
            return await self.identify(metadata)
        if not hmac.compare_digest(token.encode(), self._service_token.encode()):
            raise Unauthenticated("the service token is wrong")
        generation = await self._erasures.catch_up(int(metadata.get("x-warmline-generation", NOW)))
        rights: dict[str, Any] = dict.fromkeys(
            set(metadata.get("x-warmline-rights", "is_service").split()) & set(_RIGHTS), True
        )
        tenant, key = metadata.get("x-warmline-tenant", ""), metadata.get("x-api-key", "")
        packed = metadata.get("x-warmline-allowance-bin")
        allowance = msgspec.json.decode(packed, type=Allowance) if packed else None
        return Caller(tenant, key, allowance=allowance, generation=generation, **rights)

    def on_behalf_of(self, caller: Caller) -> tuple[tuple[str, str | bytes], ...]:
        """The metadata of a call to another service, which gives it the caller's rights and no more."""
        metadata = (
            ("x-warmline-service-token", self._service_token),
            ("x-warmline-tenant", caller.tenant),
            ("x-warmline-generation", str(caller.generation)),
            ("x-warmline-rights", " ".join(right for right in _RIGHTS if getattr(caller, right)) or "none"),
            ("x-api-key", caller.provider_key),
        )
        if caller.allowance is None:
            return metadata
        return (*metadata, ("x-warmline-allowance-bin", msgspec.json.encode(caller.allowance)))

    async def still_stands(self, caller: Caller) -> bool:
        """For work long after its request: whether the key still works, and with the same allowance."""
        if not caller.credential:
            return caller.allowance == self.total
        try:
            _, key, allowance = await self._look_up(caller.credential, is_gateway_key=True)
        except (Unauthenticated, DatabaseDown):
            return False
        may_call = key.terms.access != "metrics" and not key.has_expired(self._clock.now())
        return may_call and caller.allowance == self._with_total(allowance)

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

    async def tenant_of(self, key: str) -> str:
        return (await self._look_up(self._digest(key), key.startswith(GATEWAY_KEY_PREFIX))).key.tenant

    def _with_total(self, own: Allowance | None) -> Allowance | None:
        return Allowance(own.models, own.caps + self.total.caps) if own and self.total else own or self.total

    async def _look_up(self, digest: str, is_gateway_key: bool) -> _Checked:
        known = self._checked.get(digest)
        if known and time.monotonic() - known.at < _RECHECK_SECONDS:
            return known
        if (check := self._checking.get(digest)) is None:  # Requests that come together share one query.
            check = self._checking[digest] = asyncio.create_task(self._check(digest, is_gateway_key, known))
            check.add_done_callback(lambda _: self._checking.pop(digest))
        return await asyncio.shield(check)

    async def _check(self, digest: str, is_gateway_key: bool, known: _Checked | None) -> _Checked:
        unlisted = None if is_gateway_key else Key(digest, PROVIDER_KEY_TENANT_PREFIX + digest[:20])
        listed = credentials.select().where(
            credentials.c.digest == digest, credentials.c.revoked_at.is_(None)
        )
        run = self._database.run_briefly if known or unlisted else self._database.run_patiently
        try:
            row = await run(lambda connection: connection.execute(listed).first())
        except DatabaseDown:
            if meanwhile := known or (unlisted and _Checked(0, unlisted, None)):
                return meanwhile
            raise
        if (key := Key.of(row) if row else unlisted) is None:
            self._checked.pop(digest, None)
            raise Unauthenticated("this gateway key is unknown or revoked")
        allowance = Allowance(key.terms.models, key.caps) if key.terms.models or key.caps else None
        checked = self._checked[digest] = _Checked(time.monotonic(), key, allowance)
        return checked

    async def _has_one_user(self) -> bool:
        """Once gateway keys exist, other people use this gateway, and nobody sees all without a key."""
        if time.monotonic() - self._counted_at >= _RECHECK_SECONDS:
            any_key = sa.select(sa.func.max(credentials.c.key_id))
            try:
                key_id = await self._database.run_briefly(lambda connection: connection.scalar(any_key))
            except DatabaseDown:
                return False
            self._counted_at, self._has_keys = time.monotonic(), bool(key_id)
        return not self._has_keys


def _without_scheme(value: str) -> str:
    return (value[6:] if value[:6].lower() == "bearer" else value).strip()
