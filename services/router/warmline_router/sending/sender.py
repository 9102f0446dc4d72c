"""Signs an attempt's call and sends it."""

import logging

from warmline.complaints import Complaints
from warmline.dialects.shapes import parse
from warmline.errors import Unavailable, WarmlineError
from warmline.providers.refusals import status_of_event
from warmline.runtime import Runtime
from warmline.upstreams.client import never_connected
from warmline_router.admission import Admission
from warmline_router.attempt import Attempt, Result
from warmline_router.sending.fan_out import FanOut
from warmline_router.sending.opening import OpenedReply
from warmline_router.sending.relay import is_stream

log = logging.getLogger(__name__)
log.addFilter(Complaints())


class Sender:
    def __init__(self, runtime: Runtime, admission: Admission) -> None:
        self._runtime, self.admission = runtime, admission
        self._timeout = runtime.settings.router.upstream_timeout_seconds
        self._fan_out = FanOut(runtime.settings.router.fan_out_seconds)

    async def send(self, attempt: Attempt, result: Result) -> None:
        """Returns once the upstream has begun to answer, or has refused. `result` says which."""
        attempt.request.release()
        async with self._fan_out.in_order(attempt):
            await self._send(attempt, result, self._timeout)
            if len(attempt.choice.pool) > 1:  # Else there is nobody to turn to, and no reason to wait.
                await _read_opening(attempt, result)
        self.admission.note_status(attempt.request.tenant, result.status)

    async def send_and_read(self, attempt: Attempt, timeout: float | None = None) -> Result:
        """For a call whose reply goes to no client as it comes."""
        await self._send(attempt, result := Result(), timeout or self._timeout, is_whole=True)
        if result.reply and not result.failure:
            result.outcome = attempt.target.dialect.replies.outcome(parse(await result.reply.read()))
        return result

    async def _send(
        self, attempt: Attempt, result: Result, timeout: float, *, is_whole: bool = False
    ) -> None:
        provider, result.is_sent = attempt.target.provider, True
        try:
            reply = await self._runtime.client.call(provider, attempt.call, attempt.credentials, timeout)
            result.reply, result.status = reply, reply.status
            if is_whole or reply.status >= 400:
                result.refusal = provider.classify(reply.status, await reply.read())
        except Unavailable as error:
            log.warning("No answer from %s: %s", attempt.target.name, error)
            result.failure, result.is_sent = error, not never_connected(error)
        except WarmlineError:  # The provider would not sign it.
            result.is_sent = False
            raise


async def _read_opening(attempt: Attempt, result: Result) -> None:
    """The reply keeps its own status, so if no member takes over, the client gets the stream as it came."""
    if result.reply and is_stream(attempt, result.reply):
        result.reply = opened = OpenedReply(result.reply)
        if status := status_of_event(event := await opened.first_event()):
            result.status, result.refusal = status, attempt.target.provider.classify(status, event)
