"""Which members of a pool are down. Only members that are configured, and in use, are ever checked."""

import asyncio
import logging
from dataclasses import dataclass

import aiohttp

from warmline.errors import Unavailable
from warmline.runtime import Runtime
from warmline.upstreams.hosts import Target
from warmline_router.reporting.metrics import MEMBER_UP
from warmline_router.reporting.server_metrics import server_url

log = logging.getLogger(__name__)

_STRIKES = 3
_CHECK_TIMEOUT_SECONDS = 5
_GATEWAY_ERRORS = (502, 503, 504)
_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


@dataclass(slots=True)
class _Member:
    target: Target
    strikes: int = 0
    has_answered: bool = True  # Since the last round of checks.


class PoolHealth:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._members: dict[str, _Member] = {}

    def is_up(self, target: Target) -> bool:
        return self._member(target).strikes < _STRIKES

    def is_out_of_service(self, target: Target, status: int) -> bool:
        """As a server that is loading its model. A relay's 503 may hide a call that was billed."""
        return status == 503 and target.self_hosted and not self.is_up(target)

    def note_failure(self, target: Target, error: Unavailable) -> None:
        member = self._member(target)
        self._set(member, _STRIKES if never_connected(error) else member.strikes + 1)

    async def note_status(self, target: Target, status: int) -> None:
        member = self._member(target)
        if status not in _GATEWAY_ERRORS:
            member.has_answered = True
            self._set(member, 0)
        elif not target.self_hosted:
            self._set(member, member.strikes + 1)
        else:  # A full queue is also a 503, and no reason to leave a warm cache.
            await self._check(member)

    def _member(self, target: Target) -> _Member:
        if (member := self._members.get(target.host.name)) is None:
            if not self._members:
                self._runtime.every(self._runtime.settings.router.health_check_seconds, self._check_all)
            member = self._members[target.host.name] = _Member(target)
            self._set(member, 0)
        return member

    async def _check_all(self) -> None:
        due = [
            member
            for member in self._members.values()
            if member.strikes >= _STRIKES or (member.target.self_hosted and not member.has_answered)
        ]
        for member in self._members.values():
            member.has_answered = False
        await asyncio.gather(*map(self._check, due))

    async def _check(self, member: _Member) -> None:
        """It carries no key and costs nothing. A refusal shows life as well as an answer does."""
        host = member.target.host
        url = server_url(host, "/health") if member.target.self_hosted else host.url("/models")
        try:
            reply = await self._runtime.provider.send(url, {}, method="GET", timeout=_CHECK_TIMEOUT_SECONDS)
        except Unavailable as error:
            self.note_failure(member.target, error)
        else:
            await reply.close()
            self._set(member, _STRIKES if reply.status in _GATEWAY_ERRORS else 0)

    def _set(self, member: _Member, strikes: int) -> None:
        name, is_up = member.target.host.name, strikes < _STRIKES
        if is_up != (member.strikes < _STRIKES):
            log.warning("Pool member %s is %s", name, "back" if is_up else "down")
        member.strikes = strikes
        MEMBER_UP.labels(name).set(is_up)


def never_connected(error: BaseException | None) -> bool:
    """Then no byte of the request has left, so sending it elsewhere cannot bill twice."""
    if isinstance(error, _NEVER_CONNECTED):
        return True
    return error is not None and never_connected(error.__cause__)
