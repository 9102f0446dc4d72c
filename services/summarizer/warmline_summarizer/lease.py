"""A lease that lasts as long as its job, and runs out soon after its holder dies."""

import contextlib
from collections.abc import AsyncIterator

from warmline.clock import Timer
from warmline.runtime import Runtime
from warmline.storage.database import DatabaseDown

_SECONDS = 15.0


@contextlib.asynccontextmanager
async def leased(runtime: Runtime, name: str, holder: str | None = None) -> AsyncIterator[bool]:
    """Gives `False` if another holder has it."""
    if (token := await runtime.leases.claim(name, _SECONDS, holder)) is None:
        yield False
        return
    renewal = None
    timer: Timer

    def renew() -> None:
        nonlocal timer, renewal
        renewal = runtime.spawn(runtime.leases.claim(name, _SECONDS, token))
        timer = runtime.clock.call_at(runtime.clock.now() + _SECONDS / 3, renew)

    timer = runtime.clock.call_at(runtime.clock.now() + _SECONDS / 3, renew)
    try:
        yield True
    finally:
        timer.cancel()
        if renewal:
            await renewal
        with contextlib.suppress(DatabaseDown):
            await runtime.leases.release(name, token)
