"""Parallel requests that share a cold prefix would each pay to write it, so all but one wait briefly."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from warmline_router.turn import Turn


@dataclass(frozen=True, slots=True)
class _Writer:
    answered: asyncio.Event
    worth_waiting_until: float  # An unstreamed call writes long before it answers.


class FanOut:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._writers: dict[tuple[str, str, int], _Writer] = {}

    @asynccontextmanager
    async def in_order(self, turn: Turn) -> AsyncIterator[None]:
        """Leave the block once the upstream has begun to answer: from then on its writes can be read."""
        layout, where = turn.sent_layout, (turn.tenant, turn.target.host.name)
        writes = [(*where, prefix) for prefix in layout.writes] if layout else []
        needs = [(*where, layout.reads), *writes] if layout and self._writers else []
        earlier = [self._writers[key] for key in needs if key in self._writers]
        mine = [key for key in dict.fromkeys(writes) if key not in self._writers]
        me = _Writer(asyncio.Event(), time.monotonic() + self._patience)
        self._writers.update(dict.fromkeys(mine, me))
        try:
            for writer in earlier:
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        writer.answered.wait(), writer.worth_waiting_until - time.monotonic()
                    )
            yield
        finally:
            me.answered.set()
            for key in mine:
                del self._writers[key]
