"""Responses replies, whole and streamed."""

import re
from collections.abc import Iterator

from warmline.dialects.base import Replies, Unfoldable
from warmline.dialects.chat.reply import chat_error
from warmline.dialects.outcome import Outcome, note_end, note_failure, note_shared, note_stop
from warmline.dialects.shapes import as_object, as_objects, as_text, joined_text, parse
from warmline.dialects.sse import StreamReader, event_data, named_event, take_events
from warmline.jsonio import Json

_only_response_deltas = re.compile(
    rb"(?:event: response\.[a-z_]++\.delta\r?\ndata:[^\n]*+\n\r?\n)++"
).fullmatch
_NO_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class ResponsesReplies(Replies):
    def outcome(self, reply: Json) -> Outcome:
        note_response(outcome := Outcome(), reply)
        if outcome.stop_reason:
            note_end(outcome)
        return outcome

    def text(self, reply: Json) -> str:
        return "".join(joined_text(item.get("content")) for item in as_objects(reply.get("output")))

    def uses_tools(self, reply: Json) -> bool:
        return any(
            item.get("type") not in ("message", "reasoning") for item in as_objects(reply.get("output"))
        )

    def open_stream(self, *, hides_usage: bool = False) -> StreamReader:
        return _ResponsesStream()

    def error(self, status: int, message: str) -> Json:
        return chat_error(status, message)

    def error_event(self, message: str) -> bytes:
        """The SDK raises on `error`; the documented fields are beside it."""
        documented = {"code": "server_error", "message": message, "param": None, "sequence_number": 0}
        return named_event(self.error(502, message) | {"type": "error"} | documented)

    def reissued(self, reply: Json, request_id: str, *, with_thinking: bool) -> Json:
        """A client may go on from a kept reply, so its ids stay. But not if it answered another question."""
        if with_thinking and reply.get("store") is not False:
            return reply | {"usage": _NO_USAGE}
        output = [
            item if with_thinking else item | {"id": f"msg_{request_id}{index}"}
            for index, item in enumerate(as_objects(reply.get("output")))
            if with_thinking or item.get("type") != "reasoning"
        ]
        return reply | {"id": f"resp_{request_id}", "store": False, "output": output, "usage": _NO_USAGE}

    def folded(self, events: list[Json]) -> Json:
        if events[-1].get("type") != "response.completed":
            raise Unfoldable
        return as_object(events[-1].get("response"))

    def unfolded(self, reply: Json, *, with_usage: bool) -> Iterator[bytes]:
        for number, (kind, event) in enumerate(_events(reply)):
            yield named_event({"type": f"response.{kind}", "sequence_number": number, **event})


def _events(reply: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": reply | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(as_objects(reply.get("output"))):
        parts = as_objects(item.get("content")) if item.get("type") == "message" else []
        yield "output_item.added", {"output_index": index, "item": item | {"content": []} if parts else item}
        for position, part in enumerate(parts):
            place, text = (
                {"item_id": item.get("id"), "output_index": index, "content_index": position},
                part.get("text"),
            )
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": text, "logprobs": []}
            yield "output_text.done", place | {"text": text, "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": reply}


def note_response(outcome: Outcome, response: Json) -> None:
    """A Responses reply, or the copy of it in an event."""
    note_shared(outcome, response, cache_is_inside_input=True)
    items, is_background = as_objects(response.get("output")), response.get("background") is True
    if response.get("store") is not False or is_background:
        ids = (response.get("id"), *(item.get(name) for item in items for name in ("id", "container_id")))
        outcome.stored_objects = tuple(filter(None, map(as_text, ids)))
    status = response.get("status")
    outcome.is_pending = status == "queued" or (is_background and status == "in_progress")
    match status:
        case "completed":
            if any(as_text(item.get("type")).endswith("_call") and "call_id" in item for item in items):
                note_stop(outcome, "tool_calls")
            parts = (part for item in items for part in as_objects(item.get("content")))
            note_stop(outcome, "refusal" if any(part.get("type") == "refusal" for part in parts) else "end")
        case "incomplete":
            filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
            note_stop(outcome, "refusal" if filtered else "length")
        case "failed" | "cancelled":
            note_failure(outcome)


class _ResponsesStream(StreamReader):
    def feed(self, chunk: bytes) -> bytes:
        if self._unfinished or not _only_response_deltas(chunk):
            for event in take_events(self._unfinished, chunk):
                if not _only_response_deltas(event):
                    self._note(event)
        return chunk

    def finish(self) -> bytes:
        self._note(self._take_rest())
        return b""

    def _note(self, event: bytes) -> None:
        document = parse(event_data(event))
        response = as_object(document.get("response"))
        if response and document.get("type") != "response.in_progress":  # That repeats the event before it.
            note_response(self.outcome, response)
        if document.get("type") == "error" or document.get("error"):
            note_failure(self.outcome)
        elif self.outcome.stop_reason:
            note_end(self.outcome)
