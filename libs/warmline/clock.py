"""Time, real or virtual. Everything that concerns a cache's lifetime asks a `Clock`."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

LEAP_SECONDS = 86_400


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The system's, guarded against leaps of more than a day. `ClockWatch` tells it what to believe."""

    _origin: float | None = None  # The believed time, less the monotonic one.

    def now(self) -> float:
        """Unix seconds. It ignores a leap back, or what is stored meanwhile would soon look old."""
        shown, reckoned = self.shown(), self.reckoned()
        return reckoned if shown < reckoned - LEAP_SECONDS else shown

    def believed(self) -> float:
        """`now`, for deciding what has expired. It ignores a leap ahead as well."""
        shown, reckoned = self.shown(), self.reckoned()
        return reckoned if abs(shown - reckoned) > LEAP_SECONDS else shown

    def shown(self) -> float:
        return time.time()

    def reckoned(self) -> float:
        """What was last believed, and the time that this process has run since."""
        return self.shown() if self._origin is None else self._origin + time.monotonic()

    def believe(self, now: float) -> None:
        self._origin = now - time.monotonic()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(when - self.now(), callback)


@dataclass(order=True)
class _VirtualTimer:
    when: float
    order: int
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class VirtualClock(Clock):
    """Stands still until it is stepped. `Runtime.advance_to` drives it."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._timers: list[_VirtualTimer] = []
        self._order = itertools.count()

    def shown(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = _VirtualTimer(when, next(self._order), callback)
        heapq.heappush(self._timers, timer)
        return timer

    def step(self, until: float) -> bool:
        """Fire the next timer that is due by `until`. If there is none, move to `until` and say so."""
        while self._timers and self._timers[0].when <= until:
            timer = heapq.heappop(self._timers)
            if timer.callback:
                self._now = max(self._now, timer.when)
                timer.callback()
                return True
        self._now = max(self._now, until)
        return False
