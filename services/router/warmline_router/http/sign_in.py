"""Who is reading a page. A browser sends its cookie and Basic by itself, so only pages ever accept them."""

import base64
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag

from warmline.auth import CREDENTIAL_HEADERS, Caller
from warmline.errors import Forbidden, Unauthenticated
from warmline.runtime import Runtime
from warmline.storage.erasures import Scope
from warmline.v1 import stats_pb2 as pb

_LIFETIME_SECONDS = 7 * 86_400
_SEALED_FOR = "page cookies"  # In place of a tenant. No tenant's name has a space.


class Visitor(NamedTuple):
    caller: Caller  # It carries no provider key, and no right to use one.
    credential: "pb.Credential.ValueType" = pb.CREDENTIAL_UNSPECIFIED


class _Ticket(msgspec.Struct, frozen=True, array_like=True):
    """A cookie's content. It is sealed, so any replica can read it and nobody else."""

    id: str
    tenant: str
    generation: int
    expires_at: float
    gateway_key: str  # Checked on every visit. A provider key is never put here.


class SignIn:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._gate = runtime, runtime.gate
        # Cookies do not tell ports apart, and two gateways may share a host.
        self._cookie_name = f"warmline-{runtime.vault.digest('cookie name', '').hex()[:8]}"

    async def visitor(self, headers: Mapping[str, str]) -> Visitor:
        if ticket := self._ticket(headers):
            return Visitor((await self._holder_of(ticket, headers)).through_service(), pb.CREDENTIAL_COOKIE)
        keys = with_basic_as_a_key(headers)
        caller = await self._gate.identify(keys)
        has_key = any(keys.get(name) for name in CREDENTIAL_HEADERS)
        return Visitor(
            caller.through_service(), pb.CREDENTIAL_HEADER if has_key else pb.CREDENTIAL_UNSPECIFIED
        )

    async def owner_of(self, key: str, headers: Mapping[str, str]) -> Caller:
        try:
            caller = await self._gate.identify(_with_key(headers, key))
        except Forbidden as error:
            raise Unauthenticated(str(error)) from None
        if not (caller.credential or caller.provider_key):
            raise Unauthenticated("enter your key")
        return caller

    def cookie_for(self, caller: Caller, key: str, headers: Mapping[str, str]) -> str:
        until, kept_key = self._runtime.clock.now() + _LIFETIME_SECONDS, "" if caller.provider_key else key
        ticket = _Ticket(secrets.token_hex(12), caller.tenant, caller.generation, until, kept_key)
        sealed = self._runtime.vault.seal(_SEALED_FOR, msgspec.msgpack.encode(ticket))
        secure = "; Secure" if headers.get("origin", "").startswith("https:") else ""
        return self._cookie(sealed.hex(), _LIFETIME_SECONDS) + secure

    async def sign_out(self, headers: Mapping[str, str]) -> None:
        """As an erasure, which every replica hears of, so that a copy of the cookie is worthless too."""
        if ticket := self._ticket(headers):
            await self._runtime.erasures.erase(ticket.tenant, [ticket.id], lambda _: None)

    def removal(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The headers that take away a browser's cookie, if it has one."""
        return {"set-cookie": self._cookie("", 0)} if self._ticket(headers) else {}

    def _cookie(self, value: str, seconds: int) -> str:
        return f"{self._cookie_name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Lax"

    def _ticket(self, headers: Mapping[str, str]) -> _Ticket | None:
        if found := re.search(rf"{self._cookie_name}=(\w+)", headers.get("cookie", "")):
            with suppress(InvalidTag, ValueError):
                plain = self._runtime.vault.open(_SEALED_FOR, bytes.fromhex(found[1]))
                return msgspec.msgpack.decode(plain, type=_Ticket)
        return None

    async def _holder_of(self, ticket: _Ticket, headers: Mapping[str, str]) -> Caller:
        erasures, settings = self._runtime.erasures, self._runtime.settings
        generation = await erasures.catch_up()
        is_signed_out = erasures.is_erased(Scope(ticket.tenant, generation=ticket.generation), ticket.id)
        if is_signed_out or ticket.expires_at <= self._runtime.clock.now():
            raise Unauthenticated("your sign-in has ended")
        if ticket.gateway_key:
            return await self.owner_of(ticket.gateway_key, headers)
        if not (self._gate.is_open_to(headers) or settings.allow_provider_keys):
            raise Unauthenticated("a gateway key is required")
        return Caller(ticket.tenant, generation=generation)


def with_basic_as_a_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return headers
    try:
        name, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        raise Unauthenticated("authorization: not valid Basic credentials") from None
    return _with_key(headers, password or name)


def _with_key(headers: Mapping[str, str], key: str) -> Mapping[str, str]:
    """The other headers stay, since they tell whether the call came through a proxy."""
    return {**headers, **dict.fromkeys(CREDENTIAL_HEADERS, key)}
