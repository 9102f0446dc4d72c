"""Which work this replica takes on: each tenant's limits, and what gives way under overload."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from warmline.bounds import CountedCache
from warmline.errors import InvalidRequest, RateLimited
from warmline.runtime import Runtime
from warmline.settings.router import TenantLimits
from warmline_router.reporting.metrics import REFUSED

OVERLOADED = (429, 503, 529)

# The share of `max_open_requests` from which each kind of work is shed.
_SHED_FROM = {"background": 0.5, "low": 0.75, "normal": 1.0}
_STRAIN_SECONDS = 10
_MINUTE = 60
_MOST_TENANTS = 100_000
_UNLIMITED = TenantLimits()


class Admission:
    def __init__(self, runtime: Runtime) -> None:
        self._settings, self._now = runtime.settings.router, runtime.steady_time
        self._open: Counter[str] = Counter()
        self._total = 0
        # When each tenant's allowance is whole again, which is never more than a minute away.
        self._refilled_at = CountedCache[str, float]("allowances", _MOST_TENANTS, _MINUTE, timer=self._now)
        self._strained = CountedCache[str, bool]("strained", _MOST_TENANTS, _STRAIN_SECONDS, timer=self._now)

    @contextmanager
    def admitted(self, tenant: str, headers: Mapping[str, str]) -> Iterator[None]:
        limits = self._settings.limits.get(tenant) or self._settings.limits.get("*", _UNLIMITED)
        if self._sheds(tenant, priority := _priority(headers, limits)):
            wait = _STRAIN_SECONDS if priority == "low" else 1
            raise _refusal(priority, f"the gateway is too busy for requests of {priority} priority", wait)
        if limits.concurrent_requests and self._open[tenant] >= limits.concurrent_requests:
            raise _refusal(
                "concurrency", f"this tenant may have {limits.concurrent_requests} requests open", 1
            )
        if limits.requests_per_minute:
            self._spend(tenant, limits.requests_per_minute)
        self._open[tenant] += 1
        self._total += 1
        try:
            yield
        finally:
            self._total -= 1
            self._open[tenant] -= 1
            if not self._open[tenant]:
                del self._open[tenant]

    def admits_background(self, tenant: str) -> bool:
        if is_shed := self._sheds(tenant, "background"):
            REFUSED.labels("background").inc()
        return not is_shed

    def note_status(self, tenant: str, status: int) -> None:
        """What little an overloaded upstream will take is kept for people who are waiting."""
        if status in OVERLOADED:
            self._strained[tenant] = True

    def _sheds(self, tenant: str, kind: str) -> bool:
        is_full = self._total >= _SHED_FROM[kind] * self._settings.max_open_requests
        return is_full or (kind != "normal" and tenant in self._strained)

    def _spend(self, tenant: str, per_minute: int) -> None:
        now = self._now()
        refilled_at = max(now, self._refilled_at.get(tenant, now)) + _MINUTE / per_minute
        if (wait := round(refilled_at - now - _MINUTE, 3)) > 0:
            raise _refusal("rate", f"this tenant may send {per_minute} requests a minute", wait)
        self._refilled_at[tenant] = refilled_at


def _priority(headers: Mapping[str, str], limits: TenantLimits) -> str:
    """A request can lower its tenant's priority, but not raise it."""
    asked = headers.get("x-warmline-priority", "").strip().lower()
    if asked not in ("", "low", "normal"):
        raise InvalidRequest("x-warmline-priority: `low` or `normal` is required")
    return "low" if asked == "low" else limits.priority


def _refusal(reason: str, message: str, seconds: float) -> RateLimited:
    REFUSED.labels(reason).inc()
    return RateLimited(f"Warmline: {message}", math.ceil(seconds))
