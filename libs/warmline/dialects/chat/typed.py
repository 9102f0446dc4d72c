"""Typed conversations and replies, in Chat."""

from collections.abc import Iterator
from itertools import groupby

from warmline.dialects.chat.request import tool_call
from warmline.dialects.shapes import as_object, as_objects, as_text, joined_text
from warmline.dialects.typed import (
    UNSIGNED_CALL,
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

_PLAIN_THINKING = ("reasoning_content", "reasoning")
_SIGNED_THINKING = ("reasoning_details", "thinking_blocks")
# By the type of a signed entry: the field with its text, and the one with its signature.
_ENTRY_FIELDS = {
    "reasoning.text": ("text", "signature"),
    "reasoning.summary": ("summary", "signature"),
    "reasoning.encrypted": ("text", "data"),
    "thinking": ("thinking", "signature"),
    "redacted_thinking": ("thinking", "data"),
}


class ChatWriter(Writer):
    DIALECT = pb.DIALECT_CHAT
    CARRIES_THINKING_OF = ("claude",)

    def document(self) -> Json:
        tools = [{"type": "function", "function": tool} for tool in self.tools("parameters")]
        messages = self.history()
        if tools and self.maker == "deepseek":  # It demands this of every reply, whoever wrote it.
            for message in messages:
                if message["role"] == "assistant" and "reasoning_details" not in message:
                    message.setdefault("reasoning_content", "")
        request: Json = {"tools": tools} if tools else {}
        request["messages"] = [self.say("system", self.persona), *messages] if self.persona else messages
        if self.schema:
            request["response_format"] = {"type": "json_schema", "json_schema": named_schema(self.schema)}
        return request | {"reasoning_effort": self.effort} if self.effort else request

    def turn(self, role: str, pieces: list[Piece]) -> list[Json]:
        results, content = [], []
        message: Json = {"role": role, "content": None}
        for kind, wire in pieces:
            if kind == "result":
                results.append(wire)
            elif kind == "tool_call":
                message.setdefault("tool_calls", []).append(wire)
            elif kind == "thinking":
                message |= {name: message.get(name, value[:0]) + value for name, value in wire.items()}
            else:
                content.append(wire)
        if self.profile.signs_calls and "tool_calls" in message and "reasoning_details" not in message:
            stand_in = {"google": {"thought_signature": UNSIGNED_CALL}}
            message["tool_calls"][0].setdefault("extra_content", stand_in)
        if role == "assistant" or (len(content) == 1 and "text" in content[0]):
            message["content"] = joined_text(content) or None
        elif content:
            message["content"] = content
        return [*results, message] if content or role == "assistant" else results

    def attachment(self, kind: str, attachment: pb.Attachment) -> Json:
        if kind == "image":
            return {"type": "image_url", "image_url": {"url": address_of(attachment)}}
        if (text := plain_text_in(attachment)) is not None:  # Its `file` is for PDFs only.
            return self.text(as_document(attachment.name, text), {})
        file = {"filename": attachment.name or "document.pdf", "file_data": address_of(attachment)}
        return {"type": "file", "file": file}

    def thinking(self, thinking: pb.Thinking, extra: Json) -> Json | None:
        if plain := next(filter(extra.__contains__, _PLAIN_THINKING), None):
            return {plain: thinking.text}
        if not extra and thinking.signature:
            kind = "reasoning.encrypted" if thinking.redacted else "reasoning.text"
            extra = {"type": kind, "format": "anthropic-claude-v1"}
        if not (kind := as_text(extra.get("type"))):
            return None
        text, signature = _fields_of(extra)
        entry = extra | ({} if thinking.redacted else {text: thinking.text})
        entry |= {signature: thinking.signature} if thinking.signature else {}
        return {"reasoning_details" if kind.startswith("reasoning") else "thinking_blocks": [entry]}

    def call(self, call: pb.ToolCall, arguments: Json, extra: Json) -> Json:
        return tool_call(call.id, call.name, dumps(arguments).decode()) | extra

    def result(self, result: pb.ToolResult) -> Json:
        return {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}


class ChatReader(Reader):
    DIALECT = pb.DIALECT_CHAT

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._texts: dict[str, list[str]] = {}  # By field.
        self._entries: list[Json] = []  # Fragments of signed thinking.
        self._calls: list[list[Json]] = []  # Each one's fragments.
        self._numbers: dict[str, int] = {}  # Of the latest call with each `index`.

    def parts(self, reply: Json) -> Iterator[pb.Part]:
        message = _first(reply, "message")
        for entry in (entries := _entries_in(message)):
            text, signature = fields = _fields_of(entry)
            said, signed = as_text(entry.get(text)), as_text(entry.get(signature))
            thinking = pb.Thinking(text=said, signature=signed, redacted=signature == "data")
            yield self.part(entry, fields, thinking=thinking)
        for field, text in _texts_in(message):
            if field == "content":
                yield pb.Part(text=text)
            elif not entries:  # Else it is their text over again.
                yield self.part({field: ""} if field else {}, (), thinking=pb.Thinking(text=text))
        for each in as_objects(message.get("tool_calls")):
            function = as_object(each.get("function"))
            call = call_in(each.get("id"), function.get("name"), function.get("arguments"))
            yield self.part(each, ("id", "index", "type", "function"), tool_call=call)

    def deltas(self, event: Json) -> Iterator[Delta]:
        delta = _first(event, "delta")
        entries, texts = _entries_in(delta), dict(_texts_in(delta))
        self._entries += entries
        if entries and texts.keys() <= {"content"}:
            yield from (Delta("thinking", as_text(entry.get(_fields_of(entry)[0]))) for entry in entries)
        for field, text in texts.items():
            self._texts.setdefault(field, []).append(text)
            yield Delta("text" if field == "content" else "thinking", text)
        for call in as_objects(delta.get("tool_calls")):
            yield self._call_delta(call)

    def streamed(self) -> Json:
        message: Json = {field: "".join(texts) for field, texts in self._texts.items()}
        if thought := message.pop("", None):
            listed = [{"type": "thinking", "thinking": thought}]
            message["content"] = [*listed, {"type": "text", "text": message.get("content")}]
        message["reasoning_details"] = list(_whole_entries(self._entries))
        message["tool_calls"] = [
            _joined(call, "")
            | {"function": _joined([as_object(f.get("function")) for f in call], "arguments")}
            for call in self._calls
        ]
        return {"choices": [{"message": message}]}

    def _call_delta(self, fragment: Json) -> Delta:
        """Some hosts give every call the same `index`, or none, so a new id also begins a call."""
        index, call_id = str(fragment.get("index")), as_text(fragment.get("id"))
        function, number = as_object(fragment.get("function")), self._numbers.get(index)
        arguments = as_text(function.get("arguments"))
        if number is not None and call_id in ("", self._calls[number][0].get("id")):
            self._calls[number].append(fragment)
            return Delta("tool_call", arguments, number)
        number = self._numbers[index] = len(self._calls)
        self._calls.append([fragment])
        return Delta("tool_call", arguments, number, call_id, as_text(function.get("name")))


def _first(reply: Json, field: str) -> Json:
    choices = (choice for choice in as_objects(reply.get("choices")) if not choice.get("index"))
    return as_object(next(choices, {}).get(field))


def _texts_in(message: Json) -> Iterator[tuple[str, str]]:
    """By field. Thinking inside the content, as Mistral gives it, has none."""
    if field := next(filter(message.get, _PLAIN_THINKING), None):
        yield field, as_text(message[field])
    content = message.get("content")
    if thought := "".join(joined_text(part.get("thinking")) for part in as_objects(content)):
        yield "", thought
    if text := joined_text(content) + as_text(message.get("refusal")):
        yield "content", text


def _entries_in(message: Json) -> list[Json]:
    return as_objects(next(filter(None, map(message.get, _SIGNED_THINKING)), None))


def _fields_of(entry: Json) -> tuple[str, str]:
    return _ENTRY_FIELDS.get(as_text(entry.get("type")), ("text", "signature"))


def _whole_entries(fragments: list[Json]) -> Iterator[Json]:
    """An entry ends with its signature, or where another kind or index begins."""
    for _, run in groupby(fragments, lambda each: (each.get("index"), each.get("type"))):
        pending: list[Json] = []
        for fragment in run:
            pending.append(fragment)
            text, signature = _fields_of(fragment)
            if fragment.get(signature):
                yield _joined(pending, text)
                pending = []
        if any(each.get(text) for each in pending):
            yield _joined(pending, text)


def _joined(fragments: list[Json], field: str) -> Json:
    """The text in `field` is joined. Of anything else, the last value stands."""
    whole = {name: value for each in fragments for name, value in each.items() if value not in (None, "")}
    if type(whole.get(field)) is str:
        whole[field] = "".join(as_text(each.get(field)) for each in fragments)
    return whole
