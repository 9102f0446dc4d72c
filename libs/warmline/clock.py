"""Time, real or virtual. Everything that concerns a cache's lifetime asks a `Clock`."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def now(self) -> float:
        """Unix seconds."""
        return time.time()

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

    def now(self) -> float:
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
