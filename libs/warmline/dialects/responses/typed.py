"""Typed conversations and replies, in Responses."""

from collections.abc import Iterator
from itertools import groupby

from warmline.dialects.shapes import as_count, as_object, as_objects, as_text
from warmline.dialects.typed import (
    Delta,
    Piece,
    Reader,
    Writer,
    address_of,
    as_document,
    call_in,
    named_schema,
    plain_text_in,
    result_text,
)
from warmline.jsonio import Json, dumps
from warmline.v1 import common_pb2 as pb

_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
}


class ResponsesWriter(Writer):
    DIALECT = pb.DIALECT_RESPONSES

    def document(self) -> Json:
        tools = [{"type": "function", **tool, "strict": False} for tool in self.tools("parameters")]
        request: Json = {"tools": tools} if tools else {}
        # As a message, since `instructions` take no marker.
        persona = [self.say("developer", self.persona)] if self.persona else []
        request["input"] = persona + self.history()
        if self.schema:
            request["text"] = {"format": {"type": "json_schema", **named_schema(self.schema)}}
        if self.effort:
            request |= {"reasoning": {"effort": self.effort}, "include": ["reasoning.encrypted_content"]}
        return request

    def turn(self, role: str, pieces: list[Piece]) -> list[Json]:
        """What is not an item of its own is the content of a message."""
        items = []
        for is_content, run in groupby((piece.wire for piece in pieces), _is_content):
            wires = list(run)
            if not is_content:
                items += wires
            elif role == "assistant" or (len(wires) == 1 and "text" in wires[0]):
                items.append(self.say(role, "".join(wire["text"] for wire in wires)))
            else:
                items.append({"role": role, "content": wires})
        return items

    def text(self, text: str, extra: Json) -> Json:
        if not extra:
            return {"type": "input_text", "text": text}
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "role": "assistant", **extra, "content": content}

    def attachment(self, kind: str, attachment: pb.Attachment) -> Json:
        if kind == "image":
            return {"type": "input_image", "image_url": address_of(attachment), "detail": "auto"}
        if (text := plain_text_in(attachment)) is not None:
            return self.text(as_document(attachment.name, text), {})
        if attachment.url:
            return {"type": "input_file", "file_url": attachment.url}
        name = attachment.name or "document.pdf"
        return {"type": "input_file", "filename": name, "file_data": address_of(attachment)}

    def thinking(self, thinking: pb.Thinking, extra: Json) -> Json | None:
        return extra | {"encrypted_content": thinking.signature} if extra and thinking.signature else extra

    def call(self, call: pb.ToolCall, arguments: Json, extra: Json) -> Json:
        written = dumps(arguments).decode()
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": written, **extra}

    def result(self, result: pb.ToolResult) -> Json:
        return {"type": "function_call_output", "call_id": result.call_id, "output": result_text(result)}


class ResponsesReader(Reader):
    DIALECT = pb.DIALECT_RESPONSES

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._items: list[Json] = []
        self._response: Json = {}
        self._calls: dict[int, int] = {}  # Each one's number, by item.

    def parts(self, reply: Json) -> Iterator[pb.Part]:
        for item in as_objects(reply.get("output")):
            match item.get("type"):
                case "message":
                    yield self.part(item, ("type", "role", "content"), text=_words_in(item.get("content")))
                case "function_call":
                    call = call_in(item.get("call_id"), item.get("name"), item.get("arguments"))
                    yield self.part(item, ("type", "call_id", "name", "arguments"), tool_call=call)
                case "reasoning":
                    text = _words_in(item.get("summary")) or _words_in(item.get("content"))
                    thinking = pb.Thinking(text=text, signature=as_text(item.get("encrypted_content")))
                    yield self.part(item, ("encrypted_content", "status"), thinking=thinking)
                case _:
                    yield self.part(item, ())

    def deltas(self, event: Json) -> Iterator[Delta]:
        kind, text = as_text(event.get("type")), as_text(event.get("delta"))
        if kind in _DELTAS:
            yield Delta(_DELTAS[kind], text)
            return
        index, item = as_count(event.get("output_index")), as_object(event.get("item"))
        if kind == "response.function_call_arguments.delta" and index in self._calls:
            yield Delta("tool_call", text, self._calls[index])
        elif kind == "response.output_item.added" and item.get("type") == "function_call":
            number = self._calls.setdefault(index, len(self._calls))
            arguments, call_id, name = (as_text(item.get(each)) for each in ("arguments", "call_id", "name"))
            yield Delta("tool_call", arguments, number, call_id, name)
        elif kind == "response.output_item.done":
            self._items.append(item)
        self._response = as_object(event.get("response")) or self._response

    def streamed(self) -> Json:
        return {"output": self._response.get("output") or self._items}  # Not every host repeats them.


def _is_content(wire: Json) -> bool:
    return wire.get("type") in ("input_text", "input_image", "input_file")


def _words_in(parts: object) -> str:
    return "".join(as_text(part.get("text") or part.get("refusal")) for part in as_objects(parts))
