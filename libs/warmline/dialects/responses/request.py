"""A Responses request. Each item of its `input` counts as a message."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from warmline.dialects.fields import forces_a_tool, model_in, objects_in
from warmline.dialects.prompt import SHORTEST_REASONING_REPLY, SYSTEM_ROLES, Prompt
from warmline.dialects.shapes import as_object, as_text
from warmline.jsonio import Json
from warmline.models.profiles import ModelProfile
from warmline.prompt.blocks import Block, Kind

_INSTRUCTIONS = "instructions"  # The field, and the role under which it is read as a system message.
_KEPT_BY_THE_PROVIDER = ("previous_response_id", "conversation", "prompt")
_TEXT_RESULTS = ("function_call_output", "custom_tool_call_output")


class ResponsesPrompt(Prompt):
    TEXT = "input_text"
    KINDS: ClassVar[Mapping[str, Kind]] = {
        "input_text": "text",
        "output_text": "text",
        "input_file": "document",
    }
    MARKABLE = frozenset({"input_text", "input_image", "input_file"})
    SECTIONS = ("tools", _INSTRUCTIONS, "input")
    SETTINGS = ("tool_choice", "reasoning", "text")
    LIMITS = ("max_output_tokens",)

    @classmethod
    def read(cls, fields: Json, path: str = "") -> Self:
        words, instructions = as_text(fields.get("input")), fields.get(_INSTRUCTIONS)
        items = [{"role": "user", "content": words}] if words else objects_in(fields, "input")
        leading = list(takewhile(lambda item: item.get("role") in SYSTEM_ROLES, items))
        system = [{"role": _INSTRUCTIONS, "content": instructions}] if as_text(instructions) else []
        return cls(
            model_in(fields), fields, objects_in(fields, "tools"), system + leading, items[len(leading) :]
        )

    def document(self) -> Json:
        fields, system = self.fields | {"tools": self.tools} if self.tools else dict(self.fields), self.system
        if system and system[0]["role"] == _INSTRUCTIONS:
            fields[_INSTRUCTIONS], system = "\n\n".join(self.words_in(system[0])), system[1:]
        elif as_text(fields.get(_INSTRUCTIONS)):
            del fields[_INSTRUCTIONS]
        items = system + self.messages
        is_unchanged = not items or items == [{"role": "user", "content": fields.get("input")}]
        return fields if is_unchanged else fields | {"input": items}

    @property
    def traits(self) -> Json:
        fields = self.fields
        has_format = as_object(as_object(fields.get("text")).get("format")).get("type") not in (None, "text")
        return {
            "wants_data": has_format or forces_a_tool(fields.get("tool_choice")),
            "is_partial": any(map(fields.get, _KEPT_BY_THE_PROVIDER)),
            "is_kept": fields.get("store") is not False,
            "manages_context": bool(fields.get("context_management")) or fields.get("truncation") == "auto",
        }

    def shortest_limits(self, profile: ModelProfile) -> Sequence[int]:
        return (SHORTEST_REASONING_REPLY,)

    def role_of(self, message: Json) -> str:
        if "role" in message:
            return "system" if message["role"] == _INSTRUCTIONS else super().role_of(message)
        return "tool" if as_text(message.get("type")).endswith(("_output", "_response")) else "assistant"

    def parts_of(self, message: Json) -> list[Any]:
        is_result = message.get("type") in _TEXT_RESULTS
        return super().parts_of({"content": message.get("output")} if is_result else message)

    def with_parts(self, message: Json, parts: list[Json]) -> Json:
        return message | {"output" if message.get("type") in _TEXT_RESULTS else "content": parts}

    def message_blocks(self, number: int, message: Json) -> list[Block]:
        role, kind = self.role_of(message), as_text(message.get("type"))
        if "role" not in message and kind not in _TEXT_RESULTS:
            whole: Kind = "thinking" if kind == "reasoning" else "call" if "call_id" in message else "other"
            return [
                self.opaque_block(number, -1, role, "result" if role == "tool" else whole, message, False)
            ]
        blocks = [self.part_block(number, at, role, part) for at, part in enumerate(self.parts_of(message))]
        is_markable = message.get("role") != _INSTRUCTIONS
        return blocks if is_markable else [replace(block, takes_marker=False) for block in blocks]

    def thinking_in(self, message: Json) -> list[Json]:
        return []  # Reasoning items are bound to no prefix, and always go back as they came.

    def words_in(self, message: Json) -> Iterator[str]:
        if "name" in message and "call_id" in message:
            yield f"[called {message['name']} with {message.get('arguments') or message.get('input')}]"
        elif message.get("type") != "reasoning":
            yield from super().words_in(message)
