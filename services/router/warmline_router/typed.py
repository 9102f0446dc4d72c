"""The pipeline's answer as a typed reply, or as typed deltas that end in one."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from itertools import groupby

from warmline.dialects import Dialect, Outcome
from warmline.dialects.shapes import parse
from warmline.dialects.sse import event_data, take_events
from warmline.dialects.typed import Delta, Reader, error_in
from warmline.errors import WarmlineError
from warmline.jsonio import Json
from warmline.models.prices import PriceList, prompt_tokens
from warmline.upstreams.client import retry_after_in
from warmline.v1 import router_pb2 as rpc
from warmline.v1.common_pb2 import ROLE_ASSISTANT, Turn
from warmline_router.request import Parts, Request, Response

_STOP_REASONS = {
    "tool_call": rpc.STOP_REASON_TOOL_CALLS,
    "length": rpc.STOP_REASON_LENGTH,
    "refusal": rpc.STOP_REASON_REFUSAL,
}
_CODES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    413: "OUT_OF_RANGE",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}


class UpstreamError(WarmlineError):
    """An upstream refused the call, or broke off its reply."""

    def __init__(self, response: Response, message: str) -> None:
        status = response.status if response.status >= 400 else 502
        super().__init__(message or f"the upstream gave no whole reply (status {response.status})")
        self.status, self.retry_after = status, retry_after_in(response.headers)
        self.code = _CODES.get(status, "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE")
        self.facts = {"status": str(response.status)}
        self.facts |= {"upstream": response.target.name} if response.target else {}


async def typed_answer(
    request: Request, parts: Parts, prices: PriceList
) -> AsyncGenerator[rpc.ConverseStreamResponse, None]:
    """The last message holds the reply."""
    dialect, model, is_streamed = request.dialect, request.prompt.model, request.prompt.is_streamed
    async with aclosing(parts):
        response = await anext(parts)
        assert isinstance(response, Response)
        reader = dialect.reader(response.target.model if response.target else model)
        stream = _Stream(dialect, reader)
        async for chunk in parts:
            assert isinstance(chunk, bytes)
            for message in _messages(stream.deltas(chunk)):
                yield message
    if response.body is None:
        for message in _messages(stream.last_deltas()):
            yield message
        document, outcome, failure = reader.streamed(), stream.outcome, stream.failure
    else:
        document = parse(response.body)
        outcome = dialect.replies.outcome(document)
        failure = error_in(document) or response.body[:200].decode(errors="replace")
    if response.status >= 300 or not outcome.complete:
        raise UpstreamError(response, failure)
    reply = _reply(reader, document, outcome, response)
    _add_cost(reply, response, prices, request.started_at)
    if is_streamed and response.body is not None:  # Some relays answer whole, however they are asked.
        for message in _messages(_deltas_of(reply)):
            yield message
    yield rpc.ConverseStreamResponse(reply=reply)


class _Stream:
    def __init__(self, dialect: Dialect, reader: Reader) -> None:
        self._reader, self._unfinished, self.failure = reader, bytearray(), ""
        self._watcher = dialect.replies.open_stream()
        self.outcome = self._watcher.outcome

    def deltas(self, chunk: bytes) -> Iterator[Delta]:
        self._watcher.feed(chunk)
        for event in take_events(self._unfinished, chunk):
            if (data := event_data(event)).startswith(b"{"):
                document = parse(data)
                if self.outcome.stop_reason == "error":
                    self.failure = self.failure or error_in(document)
                yield from self._reader.deltas(document)

    def last_deltas(self) -> Iterator[Delta]:
        yield from self.deltas(b"\n\n")
        self._watcher.finish()


def _deltas_of(reply: rpc.Reply) -> Iterator[Delta]:
    yield from (Delta("thinking", reply.thinking), Delta("text", reply.text))
    for number, call in enumerate(reply.tool_calls):
        yield Delta("tool_call", call.input_json.decode(), number, call.id, call.name)


def _messages(deltas: Iterable[Delta]) -> Iterator[rpc.ConverseStreamResponse]:
    """Deltas of one kind that arrived together leave together, since a message costs more than its text."""
    for (kind, number), run in groupby(deltas, lambda delta: (delta.kind, delta.call)):
        first, *rest = run
        text = first.text + "".join([delta.text for delta in rest])
        if kind == "tool_call":
            call = rpc.ToolCallDelta(index=number, id=first.call_id, name=first.name, input_json=text)
            yield rpc.ConverseStreamResponse(tool_call=call)
        elif text and kind == "text":
            yield rpc.ConverseStreamResponse(text=text)
        elif text:
            yield rpc.ConverseStreamResponse(thinking=text)


def _reply(reader: Reader, document: Json, outcome: Outcome, response: Response) -> rpc.Reply:
    parts = list(reader.parts(document))
    if outcome.stop_reason == "length" and parts and parts[-1].HasField("tool_call"):
        parts.pop()  # Its arguments may have been cut short, so it must not be run.
    return rpc.Reply(
        turn=Turn(role=ROLE_ASSISTANT, parts=parts),
        text="".join(part.text for part in parts),
        thinking="".join(part.thinking.text for part in parts),
        tool_calls=[part.tool_call for part in parts if part.HasField("tool_call")],
        stop_reason=_STOP_REASONS.get(outcome.stop_reason, rpc.STOP_REASON_END),
        usage=response.usage,
        headers=response.headers,
    )


def _add_cost(reply: rpc.Reply, response: Response, prices: PriceList, at: float) -> None:
    usage, target = reply.usage, response.target
    if target is None or usage.HasField("cost_usd"):  # A stored answer is free.
        reply.cost_usd = usage.cost_usd
    elif prompt_tokens(usage) and (quote := prices.quote(usage, target.model, target.name, at)):
        reply.cost_usd = quote.rates.cost(usage) + quote.extras
        is_guessed = target.is_relay and not prices.override(target.model, target.name)
        reply.cost_is_estimate = quote.is_estimate or is_guessed
