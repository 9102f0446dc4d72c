"""Messages replies, whole and streamed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from warmline import jsonio
from warmline.dialects.base import Replies, Unfoldable, error_type
from warmline.dialects.outcome import Outcome, note_end, note_failure, note_shared, note_signature, note_stop
from warmline.dialects.shapes import as_count, as_object, as_objects, as_text, joined_text, parse
from warmline.dialects.sse import StreamReader, event_data, named_event, take_events
from warmline.dialects.usage import merge_counts
from warmline.jsonio import Json

THINKING_TYPES = ("thinking", "redacted_thinking")

_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
# JSON holds no raw line break, so a model's text cannot imitate this.
_only_block_deltas = re.compile(rb"(?:event: content_block_delta\r?\ndata:[^\n]*+\n\r?\n)++").fullmatch


class MessagesReplies(Replies):
    def outcome(self, reply: Json) -> Outcome:
        note_message(outcome := Outcome(), reply)
        if outcome.stop_reason or isinstance(reply.get("content"), list):
            note_end(outcome)
        return outcome

    def text(self, reply: Json) -> str:
        return joined_text(reply.get("content"))

    def uses_tools(self, reply: Json) -> bool:
        return any(
            block.get("type") not in ("text", *THINKING_TYPES) for block in as_objects(reply.get("content"))
        )

    def open_stream(self, *, hides_usage: bool = False) -> StreamReader:
        return _MessagesStream()

    def error(self, status: int, message: str) -> Json:
        return {"type": "error", "error": {"type": error_type(status), "message": message}}

    def error_event(self, message: str) -> bytes:
        return named_event(self.error(502, message))

    def reissued(self, reply: Json, request_id: str, *, with_thinking: bool) -> Json:
        blocks = as_objects(reply.get("content"))
        content = [block for block in blocks if with_thinking or block.get("type") not in THINKING_TYPES]
        usage = {"input_tokens": 0, "output_tokens": 0}
        return reply | {"id": f"msg_{request_id}", "content": content, "usage": usage}

    def folded(self, events: list[Json]) -> Json:
        return _fold_messages(events)

    def unfolded(self, reply: Json, *, with_usage: bool) -> Iterator[bytes]:
        return map(named_event, _message_events(reply))


def note_message(outcome: Outcome, message: Json) -> None:
    """A Messages reply, or the part of one that an event holds."""
    note_shared(outcome, message, cache_is_inside_input=False)
    for block in as_objects(message.get("content")):
        if block.get("type") in THINKING_TYPES:
            note_signature(outcome, block)
    note_stop(outcome, message.get("stop_reason"))


class MessageEvents:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.counts: Json = {}
        self.awaits_signature = False

    def note(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                message = as_object(event.get("message"))
                self.counts = as_object(message.get("usage"))
                note_message(self._outcome, message)
            case "content_block_start":
                block = as_object(event.get("content_block"))
                if block.get("type") in THINKING_TYPES:
                    self._note_thinking(block)
            case "content_block_delta":
                delta = as_object(event.get("delta"))
                if self.awaits_signature and delta.get("type") == "signature_delta":
                    self._note_thinking({"type": "thinking", "signature": delta.get("signature")})
            case "message_delta":
                self.counts = merge_counts(self.counts, as_object(event.get("usage")))
                note_message(self._outcome, as_object(event.get("delta")) | {"usage": self.counts})
            case "message_stop":
                note_end(self._outcome)
            case kind if kind == "error" or event.get("error"):
                note_failure(self._outcome)

    def _note_thinking(self, block: Json) -> None:
        note_message(self._outcome, {"content": [block]})
        self.awaits_signature = not self._outcome.thinking_signature


class _MessagesStream(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._events = MessageEvents(self.outcome)

    def feed(self, chunk: bytes) -> bytes:
        if self._unfinished or not self._is_ordinary(chunk):
            for event in take_events(self._unfinished, chunk):
                if not self._is_ordinary(event):
                    self._events.note(parse(event_data(event)))
        return chunk

    def finish(self) -> bytes:
        self._events.note(parse(event_data(self._take_rest())))
        return b""

    def _is_ordinary(self, events: bytes) -> bool:
        if self._events.awaits_signature and events.find(b"signature_delta") >= 0:
            return False
        return _only_block_deltas(events) is not None


def _fold_messages(events: list[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    deltas: defaultdict[int, list[Json]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "message_start":
                message = as_object(event.get("message"))
            case "content_block_start":
                blocks[as_count(event.get("index"))] = as_object(event.get("content_block"))
            case "content_block_delta":
                deltas[as_count(event.get("index"))].append(as_object(event.get("delta")))
            case "message_delta":
                usage = merge_counts(as_object(message.get("usage")), as_object(event.get("usage")))
                message |= as_object(event.get("delta")) | {"usage": usage}
    if "id" not in message or deltas.keys() - blocks.keys():
        raise Unfoldable
    return message | {"content": [_fold_block(block, deltas[index]) for index, block in blocks.items()]}


def _fold_block(block: Json, deltas: list[Json]) -> Json:
    pieces: defaultdict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        kind = as_text(delta.get("type"))
        pieces[kind].append(delta)
    for kind, run in pieces.items():
        match kind:
            case "text_delta" | "thinking_delta":
                key = kind.removesuffix("_delta")
                block[key] = "".join(as_text(piece.get(key)) for piece in (block, *run))
            case "signature_delta":
                block["signature"] = run[-1].get("signature")
            case "citations_delta":
                block["citations"] = as_objects(block.get("citations")) + [
                    piece.get("citation") for piece in run
                ]
            case "input_json_delta":
                if arguments := "".join(as_text(piece.get("partial_json")) for piece in run):
                    block["input"] = jsonio.loads(arguments.encode())
            case _:
                raise Unfoldable
    return block


def _message_events(message: Json) -> Iterator[Json]:
    usage = as_object(message.get("usage"))
    stop = {key: message[key] for key in _STOP_FIELDS if key in message}
    opening = message | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(as_objects(message.get("content"))):
        start, deltas = _unfold_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0} | usage}
    yield {"type": "message_stop"}


def _unfold_block(block: Json) -> tuple[Json, list[Json]]:
    match block.get("type"):
        case "text":
            return block | {"text": ""}, [{"type": "text_delta", "text": as_text(block.get("text"))}]
        case "thinking":
            deltas = [
                {"type": f"{key}_delta", key: as_text(block.get(key))} for key in ("thinking", "signature")
            ]
            return block | {"thinking": "", "signature": ""}, deltas
        case "tool_use" | "server_tool_use":
            arguments = jsonio.dumps(as_object(block.get("input"))).decode()
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    return block, []
