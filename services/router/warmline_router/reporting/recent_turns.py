"""What recent turns were sent behind their markers, for their own page. It is kept in memory only."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from warmline.bounds import CountedCache
from warmline.runtime import Runtime
from warmline.storage.erasures import Scope
from warmline_router.attempt import Attempt

_TURNS = 10  # Of each conversation.
_SECONDS = 6 * 3600  # After its last turn.
_LONGEST_TEXT = 50_000
_OVERHEAD_BYTES = 500


class _Turn(NamedTuple):
    request_id: str
    generation: int
    text: str


class RecentTurns:
    def __init__(self, runtime: Runtime) -> None:
        self._erasures, room = runtime.erasures, runtime.settings.router.shown_megabytes << 20
        self._turns = CountedCache[tuple[str, str], tuple[_Turn, ...]](
            "recent_turns", room, _SECONDS, size_of=_size, timer=runtime.steady_time
        )
        runtime.erasures.subscribe(self._drop_erased)
        runtime.every(60, self._expire)

    def add(self, attempt: Attempt) -> None:
        if not (attempt.notes and self._turns.maxsize):
            return
        request, text = attempt.request, "\n\n".join([note.text for note in attempt.notes])
        if self._erasures.is_erased(request.caller, attempt.session):
            return
        if (surplus := len(text) - _LONGEST_TEXT) > 0:
            text = (
                f"{text[:_LONGEST_TEXT]}\n[The model read {surplus:,} more characters, which are not kept.]"
            )
        key, turn = (request.tenant, attempt.session), _Turn(request.id, request.caller.generation, text)
        turns = (*self._turns.get(key, ())[1 - _TURNS :], turn)
        self._turns[key] = turns if _size(turns) <= self._turns.maxsize else (turn,)

    def texts(self, tenant: str, session: str) -> Mapping[str, str]:
        """By request id."""
        return {turn.request_id: turn.text for turn in self._turns.get((tenant, session), ())}

    def _drop_erased(self) -> None:
        for (tenant, session), turns in list(self._turns.items()):
            if self._erasures.is_erased(Scope(tenant, generation=min(t.generation for t in turns)), session):
                del self._turns[tenant, session]

    async def _expire(self) -> None:
        self._turns.expire()


def _size(turns: tuple[_Turn, ...]) -> int:
    return sum([sys.getsizeof(turn.text) + _OVERHEAD_BYTES for turn in turns])
