"""Which members of a pool are down or resting. Only configured members in use are ever checked."""

import asyncio
import logging
from dataclasses import dataclass

from cachetools import LRUCache

from warmline.errors import Unavailable
from warmline.providers import Refusal
from warmline.runtime import Runtime
from warmline.settings import Settings
from warmline.upstreams.client import never_connected
from warmline.upstreams.resolving import Target
from warmline_router.attempt import Result
from warmline_router.reporting.metrics import MEMBER_UP
from warmline_router.reporting.server_metrics import server_url

log = logging.getLogger(__name__)

_STRIKES = 3
_CHECK_TIMEOUT_SECONDS = 5
_RATE_REST_SECONDS, _ACCOUNT_REST_SECONDS, _LONGEST_REST_SECONDS = 10, 60, 3600
_GATEWAY_ERRORS = (502, 503, 504)


@dataclass(slots=True)
class _Member:
    target: Target
    strikes: int = 0
    has_answered: bool = True  # Since the last round of checks.


class PoolHealth:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._members: dict[str, _Member] = {}
        self._resting_until: LRUCache[tuple[str, str], float] = LRUCache(4096)  # By member and model.
        self._checking, self._configured = False, runtime.settings.upstreams
        runtime.follow_settings(self._forget_if_changed)

    def is_up(self, target: Target) -> bool:
        is_resting = self._resting_until.get((target.name, target.model), 0) > self._runtime.steady_time()
        return self._member(target).strikes < _STRIKES and not is_resting

    def note(self, target: Target, result: Result) -> None:
        member = self._member(target)
        if never_connected(result.failure):
            self._set(member, _STRIKES)
        elif result.failure or result.status in _GATEWAY_ERRORS:
            self._set(member, member.strikes + 1)
        else:
            member.has_answered = True
            self._set(member, 0)
        if seconds := _rest_seconds(target, result):
            self._resting_until[target.name, target.model] = self._runtime.steady_time() + seconds

    def _forget_if_changed(self, settings: Settings) -> None:
        """A name may now stand for another address or key, or be gone."""
        if settings.upstreams != self._configured:
            self._configured = settings.upstreams
            self._members.clear()
            self._resting_until.clear()
            MEMBER_UP.clear()

    def _member(self, target: Target) -> _Member:
        if (member := self._members.get(target.name)) is None:
            if not self._checking:
                self._checking = True
                self._runtime.every(self._runtime.settings.router.health_check_seconds, self._check_all)
            member = self._members[target.name] = _Member(target)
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
        upstream = member.target.upstream
        url = server_url(upstream, "/health") if member.target.self_hosted else upstream.url("/models")
        try:
            reply = await self._runtime.client.send(url, {}, method="GET", timeout=_CHECK_TIMEOUT_SECONDS)
        except Unavailable as error:
            self.note(member.target, Result(failure=error))
        else:
            await reply.close()
            self._set(member, _STRIKES if reply.status in _GATEWAY_ERRORS else 0)

    def _set(self, member: _Member, strikes: int) -> None:
        name, is_up = member.target.name, strikes < _STRIKES
        if is_up != (member.strikes < _STRIKES):
            log.warning("Pool member %s is %s", name, "back" if is_up else "down")
        member.strikes = strikes
        MEMBER_UP.labels(name).set(is_up)


def _rest_seconds(target: Target, result: Result) -> float:
    """What a caller's own key is told says nothing of the member."""
    if result.refusal == Refusal.UNAVAILABLE:
        usual = 0
    elif result.refusal == Refusal.ACCOUNT and target.key != "callers":
        usual = _RATE_REST_SECONDS if result.status == 429 else _ACCOUNT_REST_SECONDS
    else:
        return 0
    return min((result.reply and result.reply.retry_after) or usual, _LONGEST_REST_SECONDS)
