"""Requests that wait, in memory only, for their cache entry to near its end."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from warmline.auth import Caller
from warmline.clock import Timer
from warmline.upstreams.hosts import Target
from warmline.v1.assembler_pb2 import WarmPrefix
from warmline.v1.common_pb2 import Route
from warmline.v1.summarizer_pb2 import CompressRequest
from warmline_router.reporting.metrics import HELD_BYTES, OVERFLOW

_OVERHEAD_BYTES = 4096


@dataclass(slots=True, repr=False, eq=False)
class Held:
    """A call that was made, and the entry that it left in the cache."""

    caller: Caller
    session: str
    model: str
    route: Route  # As the assembler knows it.
    target: Target
    headers: dict[str, str]
    sent: bytes
    summary_id: str  # Of the summary that `sent` holds, if any.
    prefix: WarmPrefix
    summary: CompressRequest | None = None  # To be asked for if the conversation goes idle.
    asked: bytes = b""  # The client's body, for that summary.
    timer: Timer | None = None


class HeldRequests:
    def __init__(self, megabytes: int) -> None:
        self._limit, self._size = megabytes << 20, 0
        self._held: OrderedDict[tuple[str, str], tuple[Held, int]] = OrderedDict()

    def __contains__(self, held: Held) -> bool:
        entry = self._held.get((held.caller.tenant, held.prefix.id))
        return entry is not None and entry[0] is held

    def add(self, held: Held) -> None:
        self.drop(held.caller.tenant, held.prefix.id)
        size = _OVERHEAD_BYTES + len(held.sent) + len(held.asked)
        if size > self._limit:
            OVERFLOW.labels("held").inc()
            return
        self._held[held.caller.tenant, held.prefix.id] = held, size
        self._resize(size)
        while self._size > self._limit:
            OVERFLOW.labels("held").inc()
            self.drop(*next(iter(self._held)))

    def drop(self, tenant: str, prefix_id: str) -> None:
        if entry := self._held.pop((tenant, prefix_id), None):
            held, size = entry
            self._resize(-size)
            if held.timer:
                held.timer.cancel()

    def drop_all(self, matches: Callable[[Held], bool]) -> int:
        doomed = [key for key, (held, _) in self._held.items() if matches(held)]
        for key in doomed:
            self.drop(*key)
        return len(doomed)

    def _resize(self, change: int) -> None:
        self._size += change
        HELD_BYTES.inc(change)
