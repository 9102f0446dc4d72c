"""The other services, as the router sees them: in this process or another, and none of them essential."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

from warmline.auth import Caller
from warmline.complaints import Complaints
from warmline.errors import InvalidRequest, TimedOut, Unavailable, WarmlineError
from warmline_router.reporting.metrics import DEGRADED

log = logging.getLogger(__name__)

_REST_SECONDS = 5.0
_BYTES_PER_SECOND = 2_000_000
_LARGE_BYTES = 1 << 20


class Peer:
    """After a call stalls, others fail at once, but for one every few seconds that tests the service.

    A dead service needs no such breaker: its connection is refused at once.
    """

    def __init__(self, name: str, service: object, deadline: float) -> None:
        self.name, self._service, self._deadline = name, service, deadline
        self._resting_until = 0.0
        self._complaints = Complaints()

    async def ask(self, method: str, request: Message, caller: Caller, *, size: int = 0) -> Any:
        """For a request's path: the response, or `None` after any failure. A larger `size` gets longer."""
        try:
            return await self.call(method, request, caller, size=size)
        except InvalidRequest:
            return None  # The request's fault, which the upstream will put in its own words.
        except Exception as error:
            self.note_failure(error)
            return None

    async def call(self, method: str, request: Message, caller: Caller, *, size: int = 0) -> Any:
        """With a short deadline. Raises."""
        if was_stalled := self._resting_until:
            if time.monotonic() < self._resting_until:
                raise Unavailable("it is not answering")
            self._resting_until = time.monotonic() + _REST_SECONDS
        if size > _LARGE_BYTES:
            await asyncio.sleep(0.001)  # In one process no step waits, so open streams get their turn here.
        try:
            async with asyncio.timeout(self._deadline + size / _BYTES_PER_SECOND):
                response = await self.wait_for(method, request, caller)
        except (TimeoutError, TimedOut):
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise TimedOut("it did not answer in time") from None
        if was_stalled:
            self.end_rest()
        return response

    def end_rest(self) -> None:
        self._resting_until = 0.0

    async def wait_for(self, method: str, request: Message, caller: Caller) -> Any:
        """For work that may take long. Raises."""
        return await getattr(self._service, method)(request, caller)

    def note_failure(self, error: Exception) -> None:
        DEGRADED.labels(self.name).inc()
        bug = None if isinstance(error, WarmlineError) else error
        if self._complaints.is_due(type(bug).__name__ if bug else "away"):
            log.warning("Going on without %s: %s", self.name, "it failed" if bug else error, exc_info=bug)


class Peers:
    def __init__(self, services: Mapping[str, object], deadline: float) -> None:
        self.all = [
            Peer(name, services[name], deadline) for name in ("assembler", "summarizer", "stats", "answers")
        ]
        self.assembler, self.summarizer, self.stats, self.answers = self.all
