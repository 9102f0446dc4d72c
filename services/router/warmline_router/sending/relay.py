"""Hands an upstream's reply to the client, in the client's dialect, and reads its outcome on the way."""

import time
from urllib.parse import quote

from warmline.errors import Unavailable
from warmline.upstreams.client import Reply
from warmline_router.admission import OVERLOADED
from warmline_router.attempt import Attempt, Result
from warmline_router.request import Parts, Response
from warmline_router.sending.headers import for_client

_RETRY_HEADERS = {"content-type": "application/json", "retry-after": "20", "x-should-retry": "true"}
_RETRY_MESSAGE = (
    "This conversation does not fit the model until Warmline has summarised it. Try again shortly."
)


async def relay(attempt: Attempt, result: Result) -> Parts:
    """A chunk may be empty. One follows every change of the outcome."""
    if result.failure:
        raise result.failure
    reply, request = result.reply, attempt.request
    assert reply is not None
    if result.awaits_summary:
        yield Response(503, dict(_RETRY_HEADERS), request.dialect.error_body(503, _RETRY_MESSAGE))
        return
    if not is_stream(attempt, reply):
        body = await reply.read()
        result.first_byte_seconds = time.monotonic() - request.arrived
        if reply.status < 300:
            body, result.outcome = attempt.translation.reply(body)
        else:
            body = attempt.translation.error(body, reply.status)
        yield _response(attempt, result, reply, body)
        return
    reader = attempt.translation.open_stream(we_asked_for_usage=attempt.we_ask_for_usage)
    result.outcome = outcome = reader.outcome
    try:
        async with reply as chunks:
            yield (response := _response(attempt, result, reply, None))
            async for chunk in chunks:
                if not result.first_byte_seconds:
                    result.first_byte_seconds = time.monotonic() - request.arrived
                yield reader.feed(chunk)
        ending = reader.finish()
    except Unavailable as error:  # Too late to retry, or to change the status.
        ending = b"" if outcome.complete else reader.broken(request.dialect.replies.error_event(str(error)))
    response.usage = outcome.usage
    yield ending


def is_stream(attempt: Attempt, reply: Reply) -> bool:
    kind = reply.headers.get("content-type", "")  # Some relays label their streams as plain text.
    is_whole = "json" in kind and attempt.request.dialect.stream_query in attempt.request.query
    return reply.status == 200 and ("event-stream" in kind or (attempt.is_streamed and not is_whole))


def _response(attempt: Attempt, result: Result, reply: Reply, body: bytes | None) -> Response:
    headers = for_client(reply.headers)
    headers["x-warmline-request-id"] = attempt.request.id
    if attempt.has_summary:
        headers["x-warmline-summary"] = quote(attempt.context.summary.id)
    if body is None:
        headers["x-accel-buffering"] = "no"  # For a reverse proxy in front of us.
    elif attempt.translation.is_needed:
        headers["content-type"] = "application/json"
    return Response(
        reply.status, headers, body, result.outcome.usage, result.status in OVERLOADED, attempt.target
    )
