"""Typed conversations and replies, for Gemini. A thought signature stays on the part that it signs."""

import secrets
from collections.abc import Iterator
from itertools import groupby

from warmline.dialects.shapes import as_object, as_objects, as_text
from warmline.dialects.typed import (
    UNSIGNED_CALL,
    Delta,
    Piece,
    Reader,
    Writer,
    as_document,
    call_in,
    encoded,
    plain_text_in,
)
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.v1 import common_pb2 as pb

_SIGNATURE = "thoughtSignature"
_BUDGETS = {"none": 0, "low": 2048, "medium": 8192, "high": 16_384}
_OUR_ID = "call_wl"  # Gemini may give a call no id, and is not sent one that we made up.


class GeminiWriter(Writer):
    DIALECT = pb.DIALECT_GEMINI

    def document(self) -> Json:
        self._calls: dict[str, Json] = {}  # What a result must repeat of its call, by id.
        config: Json = {}
        if self.schema:
            config |= {"responseMimeType": "application/json", "responseJsonSchema": self.schema}
        if self.effort:
            config["thinkingConfig"] = self._thinking_config()
        tools = self.tools("parametersJsonSchema")
        request = {
            "tools": tools and [{"functionDeclarations": tools}],
            "systemInstruction": self.persona and {"parts": [{"text": self.persona}]},
            "contents": self.history(),
            "generationConfig": config,
        }
        return {name: value for name, value in request.items() if value}

    def say(self, role: str, text: str) -> Json:
        return {"role": "user" if role == "user" else "model", "parts": [{"text": text}]}

    def turn(self, role: str, pieces: list[Piece]) -> list[Json]:
        calls = [piece.wire for piece in pieces if piece.kind == "tool_call"]
        if calls and self.profile.signs_calls:
            calls[0].setdefault(_SIGNATURE, UNSIGNED_CALL)
        return [self.say(role, "") | {"parts": [piece.wire for piece in pieces]}]

    def text(self, text: str, extra: Json) -> Json:
        return {"text": text, **extra}

    def attachment(self, kind: str, attachment: pb.Attachment) -> Json:
        media_type = {"mimeType": attachment.media_type} if attachment.media_type else {}
        if attachment.url:
            return {"fileData": {**media_type, "fileUri": attachment.url}}
        if (text := plain_text_in(attachment)) is not None:
            return self.text(as_document(attachment.name, text), {})
        return {"inlineData": {**media_type, "data": encoded(attachment)}}

    def thinking(self, thinking: pb.Thinking, extra: Json) -> Json | None:
        signature = {_SIGNATURE: thinking.signature} if thinking.signature else {}
        return {"text": thinking.text, "thought": True, **signature, **extra}

    def call(self, call: pb.ToolCall, arguments: Json, extra: Json) -> Json:
        has_id = call.id and not call.id.startswith(_OUR_ID)
        named = self._calls[call.id] = {"id": call.id, "name": call.name} if has_id else {"name": call.name}
        return {"functionCall": {**named, "args": arguments}, **extra}

    def result(self, result: pb.ToolResult) -> Json:
        if (named := self._calls.get(result.call_id)) is None:
            raise InvalidRequest("a result's `call_id` is that of no earlier call", "tool_results")
        return {
            "functionResponse": {**named, "response": {"error" if result.is_error else "output": result.text}}
        }

    def _thinking_config(self) -> Json:
        if self.profile.signs_calls:  # These take a level, and always think.
            return {"thinkingLevel": self.effort.replace("none", "low").upper(), "includeThoughts": True}
        budget = _BUDGETS[self.effort]
        return {"thinkingBudget": budget, "includeThoughts": budget > 0}


class GeminiReader(Reader):
    DIALECT = pb.DIALECT_GEMINI

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._parts: list[Json] = []
        self._calls = 0

    def parts(self, reply: Json) -> Iterator[pb.Part]:
        for part in _joined(_parts_in(reply)):
            text = as_text(part.get("text"))
            if "functionCall" in part:
                yield self.part(part, ("functionCall",), tool_call=_call_in(part))
            elif part.get("thought") and "text" in part:
                thinking = pb.Thinking(text=text, signature=as_text(part.get(_SIGNATURE)))
                yield self.part(part, ("text", "thought", _SIGNATURE), thinking=thinking)
            elif "text" not in part:
                yield self.part(part, ())
            elif text or _SIGNATURE in part:
                yield self.part(part, ("text",), text=text)

    def deltas(self, event: Json) -> Iterator[Delta]:
        for part in _parts_in(event):
            self._parts.append(part)
            if "functionCall" in part:
                call, self._calls = _call_in(part), self._calls + 1
                yield Delta("tool_call", call.input_json.decode(), self._calls - 1, call.id, call.name)
            else:
                yield Delta("thinking" if part.get("thought") else "text", as_text(part.get("text")))

    def streamed(self) -> Json:
        return {"candidates": [{"content": {"parts": self._parts}}]}


def _parts_in(reply: Json) -> list[Json]:
    first = next((each for each in as_objects(reply.get("candidates")) if not each.get("index")), {})
    return as_objects(as_object(first.get("content")).get("parts"))


def _call_in(part: Json) -> pb.ToolCall:
    """The id is left in the part, so that a stream's deltas and its whole reply agree."""
    call = as_object(part["functionCall"])
    call["id"] = call.get("id") or f"{_OUR_ID}{secrets.token_hex(8)}"
    return call_in(call["id"], call.get("name"), call.get("args"))


def _joined(parts: list[Json]) -> Iterator[Json]:
    """Text joins the text before it. A part with a signature must stay as it came."""

    def sort_of(part: Json) -> bool | None:
        is_text = type(part.get("text")) is str and part.keys() <= {"text", "thought"}
        return bool(part.get("thought")) if is_text else None

    for is_thought, run in groupby(parts, sort_of):
        if is_thought is None:
            yield from run
        else:
            yield {"text": "".join(part["text"] for part in run), "thought": is_thought or None}
