"""A Messages stream as a Chat stream."""

from typing import Literal

import msgspec

from warmline import jsonio
from warmline.dialects.messages.reply import MessageEvents
from warmline.dialects.outcome import note_end, note_failure
from warmline.dialects.shapes import as_count, as_object, as_objects, as_text, parse
from warmline.dialects.sse import DONE, StreamReader, data_event, event_data, take_events
from warmline.dialects.translate import reply as chat_reply
from warmline.dialects.translate.assistant import reasoning_detail, thinking_place
from warmline.dialects.translate.tools import CallStyle
from warmline.dialects.translate.trimming import Trimmer
from warmline.jsonio import Json

_DELTA_OPENING = b"event: content_block_delta\ndata:"
_DELTA_OPENING_LENGTH = len(_DELTA_OPENING)
_MAX_OPEN_CALLS = 1024
_PING = b": ping\n\n"


class _Text(msgspec.Struct, gc=False):
    type: Literal["text_delta"]
    text: str


class _TextEvent(msgspec.Struct, gc=False):
    delta: _Text


_decode_text_event = msgspec.json.Decoder(_TextEvent).decode


class _Call(msgspec.Struct):
    index: int
    unsent_arguments: str  # A call without input has no deltas, but Chat clients need "{}".
    held: list[str] | None  # A free-form call's JSON, which can be unwrapped only when it is whole.


class MessagesToChat(StreamReader):
    def __init__(self, style: CallStyle, trimmer: Trimmer, *, include_usage: bool) -> None:
        super().__init__()
        self._style, self._trimmer = style, trimmer
        self._include_usage = include_usage
        self._events = MessageEvents(self.outcome)
        self._ended = False
        self._passes_text = not trimmer.is_needed
        self._calls = self._thoughts = self._characters = 0
        self._open_calls: dict[int, _Call] = {}  # By block index.
        self._block_start = 0  # In characters.
        self._citations: list[Json] = []  # The open block's.
        self._annotations: list[Json] = []  # Sent at the end, since SDKs cannot join several lists of them.
        self._open({})

    def feed(self, chunk: bytes) -> bytes:
        if not self._unfinished and (text := self._ordinary_text(chunk)):
            return text
        events = take_events(self._unfinished, chunk)
        return b"".join([self._ordinary_text(event) or self._translate(event) for event in events])

    def finish(self) -> bytes:
        rest = self._take_rest()
        last = self._translate(rest) if parse(event_data(rest)) else b""
        if self._ended:
            return last
        if self.outcome.stop_reason:  # Only `message_stop` is missing.
            return last + self._end()
        return last + self._fail({}, "the upstream's stream ended early")

    def _ordinary_text(self, event: bytes) -> bytes | None:
        if not self._passes_text or not event.startswith(_DELTA_OPENING) or not event.endswith(b"\n\n"):
            return None
        try:
            text = _decode_text_event(event[_DELTA_OPENING_LENGTH:]).delta.text
        except (ValueError, RecursionError):
            return None
        self._characters += len(text)
        return self._text_opening + jsonio.dumps(text) + b'},"finish_reason":null}]}\n\n'

    def _translate(self, raw: bytes) -> bytes:
        if self._ended:
            return b""
        data = event_data(raw)
        if data in (b"", b"[DONE]"):
            return _PING
        event = parse(data)
        if not event:
            return self._fail({}, "the upstream sent an unreadable stream event")
        self._events.note(event)
        match event.get("type"):
            case "message_start":
                self._open(as_object(event.get("message")))
                return self._chunk({"role": "assistant", "content": ""})
            case "content_block_start" | "content_block_delta" if self._trimmer.has_stopped:
                return _PING  # The rest is read only for the usage at its end.
            case "content_block_start":
                return self._start_block(as_count(event.get("index")), as_object(event.get("content_block")))
            case "content_block_delta":
                return self._continue_block(as_count(event.get("index")), as_object(event.get("delta")))
            case "content_block_stop":
                return self._stop_block(as_count(event.get("index")))
            case "message_delta":
                return b""
            case "message_stop":
                return self._end()
            case kind if kind == "error" or event.get("error"):
                return self._fail(event, "the upstream's stream failed")
        return _PING

    def _open(self, message: Json) -> None:
        self._envelope = chat_reply.envelope(message, "chat.completion.chunk")
        self._text_opening = (
            b'data: %b,"choices":[{"index":0,"delta":{"content":' % jsonio.dumps(self._envelope)[:-1]
        )

    def _start_block(self, index: int, block: Json) -> bytes:
        self._block_start, self._citations = self._characters, as_objects(block.get("citations"))
        match block.get("type"):
            case "text" if text := as_text(block.get("text")):
                return self._text(text)
            case "tool_use" if len(self._open_calls) >= _MAX_OPEN_CALLS:
                return self._fail({}, "the upstream opened too many tool calls")
            case "tool_use":
                return self._start_call(index, block)
            case "thinking" | "redacted_thinking":
                self._thoughts += 1
                held = self._say(self._trimmer.rest())
                place = thinking_place(self._characters, self._calls)
                return held + self._reasoning(reasoning_detail(block, self._thoughts - 1) | place)
        return b""

    def _start_call(self, index: int, block: Json) -> bytes:
        opening = chat_reply.whole_call(block | {"input": {}}, self._style)
        if "function" in opening:
            opening["function"]["arguments"] = ""
        call = _Call(self._calls, chat_reply.tool_arguments(block), [] if "custom" in opening else None)
        self._open_calls[index] = call
        self._calls += 1
        return self._call_chunk(call, opening)

    def _continue_block(self, index: int, delta: Json) -> bytes:
        thought = {"type": "reasoning.text", "index": max(self._thoughts - 1, 0)}
        match delta.get("type"):
            case "text_delta":
                return self._text(as_text(delta.get("text")))
            case "citations_delta":
                self._citations.append(as_object(delta.get("citation")))
            case "input_json_delta":
                return (
                    self._arguments(self._open_calls.get(index), as_text(delta.get("partial_json"))) or _PING
                )
            case "thinking_delta":
                return self._reasoning(thought | {"text": as_text(delta.get("thinking"))})
            case "signature_delta":
                return self._reasoning(thought | {"signature": as_text(delta.get("signature"))})
        return _PING

    def _stop_block(self, index: int) -> bytes:
        self._note_citations()
        call = self._open_calls.pop(index, None)
        if call and call.held is not None:
            arguments = parse(("".join(call.held) or call.unsent_arguments).encode())
            return self._call_chunk(call, {"custom": {"input": as_text(arguments.get("input"))}})
        return self._arguments(call, call.unsent_arguments) if call else b""

    def _note_citations(self) -> None:
        self._annotations += chat_reply.annotations(self._citations, self._block_start, self._characters)
        self._citations = []

    def _text(self, text: str) -> bytes:
        said = self._say(self._trimmer.feed(text))
        return said + self._last_chunks("stop") if self._trimmer.has_stopped else said or _PING

    def _say(self, text: str) -> bytes:
        self._characters += len(text)
        return self._chunk({"content": text}) if text else b""

    def _last_chunks(self, finish_reason: str) -> bytes:
        held = self._say(self._trimmer.rest())
        self._note_citations()
        sources = self._chunk({"annotations": self._annotations}) if self._annotations else b""
        return held + sources + self._chunk({}, finish_reason)

    def _reasoning(self, detail: Json) -> bytes:
        text = {"reasoning_content": detail["text"]} if detail.get("text") else {}
        return self._chunk({**text, "reasoning_details": [detail]})

    def _arguments(self, call: _Call | None, arguments: str) -> bytes:
        """The input of a tool that the provider runs itself is not the client's to see."""
        if call is None or not arguments:
            return b""
        if call.held is not None:
            call.held.append(arguments)
            return b""
        call.unsent_arguments = ""
        return self._call_chunk(call, {"function": {"arguments": arguments}})

    def _call_chunk(self, call: _Call, part: Json) -> bytes:
        return self._chunk(chat_reply.call_fields([{"index": call.index, **part}], self._style))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return data_event(
            self._envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
        )

    def _end(self) -> bytes:
        self._ended, self._passes_text = True, False
        note_end(self.outcome)
        reason = chat_reply.finish_reason(self.outcome, self._style)
        ending = b"" if self._trimmer.has_stopped else self._last_chunks(reason)
        if self._include_usage:
            ending += data_event(
                self._envelope | {"choices": [], "usage": chat_reply.chat_usage(self.outcome.usage)}
            )
        return ending + DONE

    def _fail(self, event: Json, fallback: str) -> bytes:
        self._ended, self._passes_text = True, False
        note_failure(self.outcome)
        error = {key: as_text(as_object(event.get("error")).get(key)) for key in ("type", "message")}
        return data_event(chat_reply.error_to_chat({"error": error}, 502, fallback))
