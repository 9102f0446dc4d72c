"""Typed conversations and replies, in Messages."""

import re
from collections import Counter
from collections.abc import Iterator

from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.shapes import as_count, as_object, as_objects, as_text
from warmline.dialects.translate.request import add_format, add_thinking
from warmline.dialects.typed import (
    Delta,
    Piece,
    Reader,
    Writer,
    arguments_in,
    call_in,
    encoded,
    plain_text_in,
)
from warmline.jsonio import Json
from warmline.v1 import common_pb2 as pb

_NOT_IN_CALL_ID = re.compile(r"[^a-zA-Z0-9_-]")


class MessagesWriter(Writer):
    DIALECT = pb.DIALECT_MESSAGES
    CARRIES_THINKING_OF = ("claude",)

    def document(self) -> Json:
        self._uses: Counter[str] = Counter()  # Of each call id.
        sections = {
            "tools": self.tools("input_schema"),
            "system": [self.text(self.persona, {})] if self.persona else [],
        }
        request: Json = {name: section for name, section in sections.items() if section}
        request["messages"] = self.history()
        if self.schema:
            add_format(request, {"type": "json_schema", "json_schema": {"schema": self.schema}})
        if self.effort and "thinking" not in self.parameters:
            limit = as_count(self.conversation.max_tokens, self.parameters.get("max_tokens"), self.limit)
            request |= {"max_tokens": limit, "tool_choice": as_object(self.parameters.get("tool_choice"))}
            add_thinking(request, {"reasoning_effort": self.effort}, self.profile)
            del request["max_tokens"], request["tool_choice"]  # They only bound the thinking.
        return request

    def turn(self, role: str, pieces: list[Piece]) -> list[Json]:
        return [{"role": role, "content": [piece.wire for piece in pieces]}]

    def attachment(self, kind: str, attachment: pb.Attachment) -> Json:
        if attachment.url:
            source = {"type": "url", "url": attachment.url}
        elif (text := plain_text_in(attachment)) is not None:
            source = {"type": "text", "media_type": "text/plain", "data": text}
        else:
            source = {"type": "base64", "media_type": attachment.media_type, "data": encoded(attachment)}
        title = {"title": attachment.name} if attachment.name and kind == "document" else {}
        return {"type": kind, "source": source, **title}

    def thinking(self, thinking: pb.Thinking, extra: Json) -> Json | None:
        if thinking.redacted:
            return {"type": "redacted_thinking", "data": thinking.signature}
        block = {"type": "thinking", "thinking": thinking.text, "signature": thinking.signature, **extra}
        return block if thinking.signature or self.maker != "claude" else None

    def call(self, call: pb.ToolCall, arguments: Json, extra: Json) -> Json:
        self._uses[call.id] += 1
        return {"type": "tool_use", "id": self._id(call.id), "name": call.name, "input": arguments, **extra}

    def result(self, result: pb.ToolResult) -> Json:
        block = {"type": "tool_result", "tool_use_id": self._id(result.call_id), "content": result.text}
        return block | {"is_error": True} if result.is_error else block

    def _id(self, given: str) -> str:
        """Other vendors repeat ids, and use characters that Messages refuses."""
        allowed, uses = _NOT_IN_CALL_ID.sub(lambda found: f"_{ord(found[0]):x}", given), self._uses[given]
        return f"{allowed}_use_{uses}" if uses > 1 else allowed


class MessagesReader(Reader):
    DIALECT = pb.DIALECT_MESSAGES

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._blocks: dict[int, Json] = {}
        self._fragments: dict[tuple[int, str], list[str]] = {}  # By block and field.
        self._calls: dict[int, int] = {}  # Each one's number, by block.

    def parts(self, reply: Json) -> Iterator[pb.Part]:
        for block in as_objects(reply.get("content")):
            if (kind := block.get("type")) == "text":
                text = as_text(block.get("text"))  # If it is blank, Messages would not take it back.
                yield self.part(block if text.strip() else {}, ("type", "text"), text=text)
            elif kind == "tool_use":
                call = call_in(block.get("id"), block.get("name"), block.get("input"))
                yield self.part(block, ("type", "id", "name", "input"), tool_call=call)
            elif kind in THINKING_TYPES:
                text, signature = as_text(block.get("thinking")), block.get("signature") or block.get("data")
                thinking = pb.Thinking(text=text, signature=as_text(signature), redacted=kind != "thinking")
                yield self.part(block, ("type", "thinking", "signature", "data"), thinking=thinking)
            else:
                yield self.part(block, ())

    def deltas(self, event: Json) -> Iterator[Delta]:
        index = as_count(event.get("index"))
        if event.get("type") == "content_block_start":
            block = self._blocks[index] = as_object(event.get("content_block"))
            if (kind := block.get("type")) == "tool_use":
                number = self._calls.setdefault(index, len(self._calls))
                yield Delta("tool_call", "", number, as_text(block.get("id")), as_text(block.get("name")))
            elif kind in ("text", "thinking"):
                yield Delta(kind, as_text(block.get(kind)))
        elif event.get("type") == "content_block_delta" and index in self._blocks:
            for field, value in as_object(event.get("delta")).items():
                if field == "citation":
                    block = self._blocks[index]
                    block["citations"] = [*as_objects(block.get("citations")), value]
                elif field != "type" and type(value) is str:
                    self._fragments.setdefault((index, field), []).append(value)
                    if field in ("text", "thinking"):
                        yield Delta(field, value)
                    elif index in self._calls:
                        yield Delta("tool_call", value, self._calls[index])

    def streamed(self) -> Json:
        for (index, field), fragments in self._fragments.items():
            block, text = self._blocks[index], "".join(fragments)
            if field != "partial_json":
                block[field] = as_text(block.get(field)) + text
            elif text:
                block["input"] = arguments_in(text)
        return {"content": list(self._blocks.values())}
