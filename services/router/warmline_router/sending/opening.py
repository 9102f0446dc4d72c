"""Looks at a stream's first event before the client gets any of it: some hosts refuse there, under a 200."""

import time
from collections.abc import AsyncIterable, AsyncIterator

from warmline.dialects.sse import event_data, is_keep_alive, take_events
from warmline.upstreams.client import Reply

_LONGEST_HOLD_SECONDS = 5  # Keep-alives are meant to reach the client.


class OpenedReply(Reply):
    """A reply that gives back what `first_event` has read, and then the rest."""

    def __init__(self, reply: Reply) -> None:
        vars(self).update(vars(reply))
        self._reply, self._read = reply, bytearray()
        self._error: Exception | None = None

    async def first_event(self) -> bytes:
        """Its data; empty if none came in time. A broken stream is left for whoever reads it to find."""
        self._rest = aiter(await self._reply.__aenter__())
        unfinished, until = bytearray(), time.monotonic() + _LONGEST_HOLD_SECONDS
        try:
            async for chunk in self._rest:
                self._read += chunk
                for event in take_events(unfinished, chunk):
                    if not is_keep_alive(event):
                        return event_data(event)
                if time.monotonic() > until:
                    break
        except Exception as error:
            self._error = error
        return event_data(bytes(unfinished))

    async def __aenter__(self) -> AsyncIterable[bytes]:
        return self._chunks()

    async def _chunks(self) -> AsyncIterator[bytes]:
        yield bytes(self._read)
        if self._error:
            raise self._error
        async for chunk in self._rest:
            yield chunk
