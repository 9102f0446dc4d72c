"""A Messages or Chat request, seen as the provider's cache sees it: tools, system, then history.

A `Prompt` is never changed. Services in one process share one parse and one set of hashes, so an edit
copies whatever it touches.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import takewhile
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from propcache.api import cached_property

from warmline.errors import InvalidRequest
from warmline.jsonio import Json, dumps_long, loads
from warmline.v1.common_pb2 import DIALECT_CHAT, TTL_1H, TTL_5M, TTL_UNSPECIFIED, Dialect, Ttl

BYTES_PER_TOKEN = 4
MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")
SYSTEM_ROLES = ("system", "developer")
THINKING_KINDS = ("thinking", "redacted_thinking")

_BLOCK_OVERHEAD_TOKENS = 3
_IMAGE_TOKENS = 1500
_FILE_BYTES_PER_TOKEN = 30
_NOT_EXTRAS = frozenset({"role", "content", *MARKER_FIELDS})
_DIGEST, _MARKER, _TOKENS = attrgetter("digest"), attrgetter("marker"), attrgetter("tokens")


class Block(msgspec.Struct, frozen=True, gc=False):
    """One position in the prompt."""

    message: int  # Index within its section.
    part: int  # Index within that message's content; -1 for its other fields, such as `tool_calls`.
    role: str
    kind: str  # The block's `type`, or "fields".
    digest: bytes  # SHA-256 of what the model reads: markers, JSON spacing and content form aside.
    tokens: int  # An estimate; 0 for empty text.
    marker: Ttl.ValueType = TTL_UNSPECIFIED  # The client's own.


@dataclass(frozen=True, eq=False)
class Prompt:
    dialect: Dialect.ValueType
    fields: Json  # The client's top-level object. Its tools, system and messages yield to those below.
    tools: list[Json]
    system: list[Json]  # As messages: Chat's leading ones, or one that holds Messages' `system`.
    messages: list[Json]

    @staticmethod
    def parse(body: bytes, dialect: Dialect.ValueType) -> "Prompt":
        """Free for a body whose `Prompt` is still in use in this process."""
        known = _in_use.get((dialect, len(body)))
        if known is not None and known.body == body:
            return known
        return Prompt.of(loads(body), dialect).shared(body)

    @staticmethod
    def of(fields: Json, dialect: Dialect.ValueType) -> "Prompt":
        if not isinstance(fields.get("model"), str):
            raise InvalidRequest("model: a string is required")
        messages, tools = (
            _objects(fields.get("messages"), "messages"),
            _objects(fields.get("tools") or [], "tools"),
        )
        if dialect == DIALECT_CHAT:
            system = list(takewhile(lambda message: message.get("role") in SYSTEM_ROLES, messages))
            return Prompt(dialect, fields, tools, system, messages[len(system) :])
        system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
        return Prompt(dialect, fields, tools, system, messages)

    def shared(self, body: bytes | None = None) -> "Prompt":
        """Let `parse` find this prompt by its body, for as long as the caller keeps it."""
        if body is not None:
            self.__dict__["body"] = body
        _in_use[self.dialect, len(self.body)] = self
        return self

    def with_(self, **changes: Any) -> "Prompt":
        """A copy with other `fields`, `tools`, `system` or `messages`. The rest keeps its hashes."""
        edited = replace(self, **changes)
        for section, blocks in (
            ("tools", "tool_blocks"),
            ("system", "system_blocks"),
            ("messages", "history"),
        ):
            if section not in changes and blocks in self.__dict__:
                edited.__dict__[blocks] = self.__dict__[blocks]
        return edited

    def with_tools_in(self, order: Sequence[int]) -> "Prompt":
        """A copy with its tools in another order, which need not be hashed again."""
        edited = self.with_(tools=[self.tools[index] for index in order])
        blocks = (self.tool_blocks[index] for index in order)
        edited.__dict__["tool_blocks"] = [
            msgspec.structs.replace(block, message=index) for index, block in enumerate(blocks)
        ]
        return edited

    @property
    def model(self) -> str:
        return str(self.fields["model"])

    @cached_property
    def body(self) -> bytes:
        fields = self.fields | {"tools": self.tools} if self.tools else dict(self.fields)
        if self.dialect == DIALECT_CHAT:
            return dumps_long(fields | {"messages": self.system + self.messages})
        if self.system:
            fields["system"] = self.system[0]["content"]
        elif fields.get("system"):
            del fields["system"]
        return dumps_long(fields | {"messages": self.messages})

    @cached_property
    def tool_blocks(self) -> list[Block]:
        return [_block(index, 0, "tools", tool) for index, tool in enumerate(self.tools)]

    @cached_property
    def system_blocks(self) -> list[Block]:
        return _blocks_of(self.system)

    @cached_property
    def history(self) -> list[Block]:
        return _blocks_of(self.messages)

    @cached_property
    def blocks(self) -> list[Block]:
        return self.tool_blocks + self.system_blocks + self.history

    @cached_property
    def tokens(self) -> int:
        return tokens_in(self.blocks)

    @cached_property
    def marks_itself(self) -> bool:
        return bool(self.fields.get("cache_control")) or any(map(_MARKER, self.blocks))

    def first(self, count: int) -> "Prompt":
        """The prompt up to the end of its first `count` blocks. Tools and system always stay whole."""
        kept = count - len(self.tool_blocks) - len(self.system_blocks)
        if kept <= 0:
            return self.with_(messages=[])
        last = self.history[kept - 1]
        message = self.messages[last.message]
        if last.part >= 0 and isinstance(message.get("content"), list):
            message = message | {"content": message["content"][: last.part + 1]}
        return self.with_(messages=[*self.messages[: last.message], message])


_in_use: WeakValueDictionary[tuple[int, int], Prompt] = WeakValueDictionary()


def parts_of(message: Json) -> list[Json]:
    """A message's content in block form."""
    content = message.get("content")
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return _objects(content or [], "content")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def without_marker(part: Json) -> Json:
    return {name: value for name, value in part.items() if name not in MARKER_FIELDS}


def marker_of(part: Json) -> Ttl.ValueType:
    marker = part.get("cache_control") or part.get("prompt_cache_breakpoint")
    if not marker:
        return TTL_UNSPECIFIED
    return TTL_1H if isinstance(marker, dict) and marker.get("ttl") == "1h" else TTL_5M


def tokens_in(blocks: Iterable[Block]) -> int:
    return sum(map(_TOKENS, blocks))


def digests_of(blocks: Iterable[Block]) -> bytes:
    return b"".join(map(_DIGEST, blocks))


def fingerprint(blocks: Iterable[Block]) -> bytes:
    """SHA-256 of a run of blocks."""
    return sha256(digests_of(blocks)).digest()


def _objects(value: object, name: str) -> list[Json]:
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise InvalidRequest(f"{name}: a list of objects is required")
    return value


def _blocks_of(messages: list[Json]) -> list[Block]:
    blocks = []
    for index, message in enumerate(messages):
        role, content = str(message.get("role")), message.get("content")
        if len(message) > 2 or content is None:
            extras = {name: value for name, value in message.items() if value and name not in _NOT_EXTRAS}
            if extras or marker_of(message):
                blocks.append(_opaque_block(index, -1, role, "fields", extras, marker_of(message)))
        if type(content) is str:
            blocks.append(_text_block(index, 0, role, content))
        elif type(content) is list:
            for position, part in enumerate(content):
                blocks.append(_block(index, position, role, part))
    return blocks


def _block(index: int, position: int, role: str, part: Any) -> Block:
    if type(part) is not dict:
        raise InvalidRequest("content: a string or a list of objects is required")
    kind, text = part.get("type"), part.get("text")
    if len(part) == 2 and kind == "text" and type(text) is str:
        return _text_block(index, position, role, text)
    marker = marker_of(part)
    bare = without_marker(part) if kind == "tool_result" or "cache_control" in part or marker else part
    if len(bare) == 2 and kind == "text" and type(text) is str:
        return _text_block(index, position, role, text, marker)
    if kind == "tool_result":
        inner = parts_of(bare)
        bare["content"] = [without_marker(each) for each in inner]
        marker = marker or max(map(marker_of, inner), default=marker)
    return _opaque_block(index, position, role, str(kind), bare, marker)


def _text_block(
    index: int, position: int, role: str, text: str, marker: Ttl.ValueType = TTL_UNSPECIFIED
) -> Block:
    data = f"{role}\n{text}".encode()
    tokens = len(data) // BYTES_PER_TOKEN + _BLOCK_OVERHEAD_TOKENS if text and not text.isspace() else 0
    return Block(index, position, role, "text", sha256(data).digest(), tokens, marker)


def _opaque_block(
    index: int, position: int, role: str, kind: str, part: Json, marker: Ttl.ValueType
) -> Block:
    data = dumps_long([role, part])
    if kind == "tool_result":
        tokens = 10 + sum(_tokens_of(each, len(dumps_long(each))) for each in part["content"])
    else:
        tokens = _tokens_of(part, len(data))
    return Block(index, position, role, kind, sha256(data).digest(), tokens + _BLOCK_OVERHEAD_TOKENS, marker)


def _tokens_of(part: Json, size: int) -> int:
    """Encoded pictures and files cost far less than their bytes would as text."""
    match part:
        case {"type": "image" | "image_url"}:
            return _IMAGE_TOKENS
        case {"type": "file" | "input_audio"} | {
            "type": "document",
            "source": {"type": "base64" | "url" | "file"},
        }:
            return max(_IMAGE_TOKENS, size // _FILE_BYTES_PER_TOKEN)
    return size // BYTES_PER_TOKEN
