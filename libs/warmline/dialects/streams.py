"""Streams that pass through in the upstream's own dialect.

Nearly every chunk is one event of ordinary text. Each reader recognises that kind cheaply and hands it
on; whatever it cannot be sure of is split into events and parsed.
"""

import re
from typing import Literal

import msgspec

from warmline.dialects.message_events import MessageEvents
from warmline.dialects.outcome import note_completion, note_end, note_failure, note_response
from warmline.dialects.shapes import as_object, as_objects, parse
from warmline.dialects.sse import StreamReader, event_data, take_events
from warmline.dialects.translate.stream import MessagesToChat
from warmline.dialects.translate.tools import USUAL_CALLS, CallStyle
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, Dialect

# JSON holds no raw line break, so a model's text cannot imitate these.
_only_block_deltas = re.compile(rb"(?:event: content_block_delta\r?\ndata:[^\n]*+\n\r?\n)++").fullmatch
_only_response_deltas = re.compile(
    rb"(?:event: response\.[a-z_]++\.delta\r?\ndata:[^\n]*+\n\r?\n)++"
).fullmatch
_only_comments = re.compile(rb"(?::[^\n]*+\n|\r?\n)++").fullmatch


def open_stream(
    upstream: Dialect.ValueType,
    client: Dialect.ValueType,
    *,
    client_wants_usage: bool,
    style: CallStyle = USUAL_CALLS,
) -> StreamReader:
    if upstream == DIALECT_CHAT:
        return _ChatStream(hide_usage=not client_wants_usage)
    if upstream == DIALECT_RESPONSES:
        return _ResponsesStream()
    if client == DIALECT_CHAT:
        return MessagesToChat(include_usage=client_wants_usage, style=style)
    return _MessagesStream()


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
        note_response(self.outcome, as_object(document.get("response")))
        if document.get("type") == "error" or document.get("error"):
            note_failure(self.outcome)
        elif self.outcome.stop_reason:
            note_end(self.outcome)


class _Continuation(msgspec.Struct, gc=False):
    """More of a tool call's arguments, or of the thinking."""

    id: None = None
    signature: Literal[""] | None = None
    data: None = None


class _OrdinaryDelta(msgspec.Struct, gc=False):
    refusal: None = None
    tool_calls: tuple[_Continuation, ...] | None = None
    reasoning_details: tuple[_Continuation, ...] | None = None
    thinking_blocks: tuple[_Continuation, ...] | None = None


class _OrdinaryChoice(msgspec.Struct, gc=False):
    delta: _OrdinaryDelta
    finish_reason: None = None
    error: None = None


class _OrdinaryChunk(msgspec.Struct, gc=False):
    """Decodes only from a Chat chunk that says nothing about the outcome."""

    choices: tuple[_OrdinaryChoice]
    usage: None = None
    error: None = None


_decode_ordinary = msgspec.json.Decoder(_OrdinaryChunk).decode


class _ChatStream(StreamReader):
    def __init__(self, *, hide_usage: bool) -> None:
        super().__init__()
        self._hide_usage = hide_usage
        self._started = False  # The first chunk is always read: it names the provider.
        self._finished = False

    def feed(self, chunk: bytes) -> bytes:
        if not self._unfinished and self._is_ordinary(chunk):
            return chunk
        events = take_events(self._unfinished, chunk)
        shown = [event for event in events if self._is_ordinary(event) or self._note(event)]
        if not self._hide_usage:
            return chunk
        # Half an event waits, as it may be the usage chunk. A keep-alive comment never does.
        if chunk.endswith(b"\n") and len(self._unfinished) <= len(chunk) and _only_comments(self._unfinished):
            shown.append(self._take_rest())
        return b"".join(shown)

    def finish(self) -> bytes:
        rest = self._take_rest()
        shown = self._note(rest)
        if self._finished:  # Not every server sends [DONE].
            note_end(self.outcome)
        return rest if self._hide_usage and shown else b""

    def _is_ordinary(self, event: bytes) -> bool:
        if not (self._started and event[:5] == b"data:" and event.endswith((b"\n\n", b"\n\r\n"))):
            return False
        try:
            _decode_ordinary(event[5:])
        except (ValueError, RecursionError):
            return False
        return True

    def _note(self, event: bytes) -> bool:
        """Returns whether a client that did not ask for usage should see the event."""
        data = event_data(event)
        if data == b"[DONE]":
            note_end(self.outcome)
            return True
        chunk = parse(data) if data else {}
        for choice in as_objects(chunk.get("choices")):
            self._started = True
            self._finished |= bool(choice.get("finish_reason"))
        note_completion(self.outcome, chunk)
        return not chunk.get("usage") or bool(chunk.get("choices") or chunk.get("error"))
