"""What every service is built on: settings, time, storage, secrets and background work."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from warmline.auth import Gate
from warmline.clock import Clock, VirtualClock
from warmline.complaints import Complaints
from warmline.errors import WarmlineError
from warmline.models.prices import PriceList
from warmline.settings import Settings
from warmline.storage.database import Database
from warmline.storage.erasures import Erasures
from warmline.storage.leases import Leases
from warmline.storage.schema import migrate
from warmline.storage.vault import Vault, master_key, unlock

if TYPE_CHECKING:
    import httpx

    from warmline.upstreams.client import Provider

log = logging.getLogger(__name__)

_CLOSING_GRACE_SECONDS = 3.0
_JUMP_SECONDS = 86_400
_DOUBT_SECONDS = 6 * 3600


class Runtime:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        database: Database,
        vault: Vault,
        transport: "httpx.AsyncBaseTransport | None",
    ) -> None:
        self.settings, self.clock, self.database, self.vault = settings, clock, database, vault
        self.erasures = Erasures(database, vault)
        self.gate = Gate(settings, database, vault, self.erasures)
        self.leases = Leases(database, clock, self.spawn)
        self.prices = PriceList(settings.prices)
        self.closing = AsyncExitStack()  # Unwound after background work has ended and been saved.
        self._transport, self._complaints = transport, Complaints()
        self._jobs: set[asyncio.Task[None]] = set()
        self._chores: list[asyncio.Task[None]] = []
        self._last_chores: list[Callable[[], Awaitable[object]]] = []

    @cached_property
    def provider(self) -> "Provider":
        from warmline.upstreams.client import Provider  # Slow to import, and only some services call out.

        provider = Provider(self._transport)
        self.closing.push_async_callback(provider.close)
        return provider

    def steady_time(self) -> float:
        """Seconds for measuring spans. Unlike the clock's, they never jump when the system's time is set."""
        return self.clock.now() if isinstance(self.clock, VirtualClock) else time.monotonic()

    def spawn(self, job: Coroutine[Any, Any, object]) -> "asyncio.Task[None]":
        """Run `job` in the background, apart from the request that caused it. A failure is logged."""
        task = asyncio.create_task(self._logged(job), context=contextvars.Context())
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)
        return task

    def every(
        self, seconds: float, chore: Callable[[], Awaitable[object]], *, also_at_close: bool = False
    ) -> None:
        """Repeat housekeeping on real time, whatever the clock."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                await self._logged(chore())

        self._chores.append(asyncio.create_task(repeat()))
        if also_at_close:
            self.at_close(chore)

    def at_close(self, chore: Callable[[], Awaitable[object]]) -> None:
        """Run `chore` once background work has ended, before those that were added earlier."""
        self._last_chores.append(chore)

    def sweep_every(self, seconds: float, sweep: Callable[[], Awaitable[object]]) -> None:
        """`every`, for a chore that deletes by age. It rests for hours after the clock has leapt ahead."""
        believed, doubted_since = self.clock.now() - self.steady_time(), None

        async def sweep_unless_in_doubt() -> None:
            nonlocal believed, doubted_since
            uptime = self.steady_time()
            if (offset := self.clock.now() - uptime) > believed + _JUMP_SECONDS:
                doubted_since = doubted_since or uptime
                if uptime - doubted_since < _DOUBT_SECONDS:
                    return
            believed, doubted_since = offset, None
            await sweep()

        self.every(seconds, sweep_unless_in_doubt)

    async def settle(self) -> None:
        """Wait for all spawned jobs, and for those that they spawn."""
        while self._jobs:
            await asyncio.wait(self._jobs)

    async def advance_to(self, when: float) -> None:
        """Move a virtual clock forward, letting each timer's work finish before the next fires."""
        assert isinstance(self.clock, VirtualClock)
        await self.settle()
        while self.clock.step(when):
            await self.settle()

    async def close(self) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=_CLOSING_GRACE_SECONDS)
        running = [*self._jobs, *self._chores]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        for chore in reversed(self._last_chores):
            await self._logged(asyncio.wait_for(chore(), _CLOSING_GRACE_SECONDS))
        await self.closing.aclose()

    async def _logged(self, work: Awaitable[object]) -> None:
        try:
            await work
        except WarmlineError as error:
            if self._complaints.is_due(str(error)):
                log.warning("Background work failed: %s", error)
        except Exception as error:
            if self._complaints.is_due(type(error).__name__):
                log.exception("Background work failed")


@asynccontextmanager
async def open_runtime(
    settings: Settings,
    *,
    clock: Clock | None = None,
    transport: "httpx.AsyncBaseTransport | None" = None,
    split: bool = False,
) -> AsyncIterator[Runtime]:
    """`split` says that other services run in other processes, so no master key may be made up here."""
    master = master_key(settings, may_generate=not split and settings.database_url is None)
    database = Database(settings)
    try:
        await database.run(migrate)
        runtime = Runtime(settings, clock or Clock(), database, await unlock(database, master), transport)
        await runtime.erasures.listen()
        runtime.every(1, runtime.erasures.listen)
        runtime.sweep_every(600, runtime.leases.sweep)
        try:
            yield runtime
        finally:
            await runtime.close()
    finally:
        database.close()
