"""Keeps thinking valid on models that bind it to its prefix.

Notes are filed under the signature of the thinking that they led to. Only the conversation that received that
reply can present it, so a note never enters another conversation, and a regenerated reply brings its own.
"""

from collections.abc import Mapping, Sequence

from warmline.jsonio import Json
from warmline.prompt.blocks import THINKING_KINDS, parts_of
from warmline.prompt.notes import Note, with_notes

DROP_BLOCK_BETA = "thinking-binding-controls-2026-08-01"

_SIGNED_CHAT_FIELDS = ("reasoning_details", "thinking_blocks")
_CHAT_FIELDS = ("reasoning", "reasoning_content", *_SIGNED_CHAT_FIELDS)


def signatures_in(messages: Sequence[Json]) -> dict[int, str]:
    """The first thinking signature of each reply that has one, by message."""
    found = {}
    for index, message in enumerate(messages):
        if message.get("role") == "assistant":
            signatures = (block.get("signature") or block.get("data") for block in _thinking_of(message))
            if signature := next(filter(None, signatures), None):
                found[index] = str(signature)
    return found


def is_requested(fields: Json) -> bool:
    match fields.get("thinking") or fields.get("reasoning") or fields.get("reasoning_effort"):
        case None | "none" | {"type": "disabled"} | {"enabled": False}:
            return False
    return True


def in_tool_round(messages: Sequence[Json]) -> bool:
    for message in reversed(messages):
        if message.get("role") in ("user", "tool"):
            return message["role"] == "tool" or any(
                part.get("type") == "tool_result" for part in parts_of(message)
            )
    return False


def replayed(
    messages: Sequence[Json], notes: Mapping[int, Sequence[Note]], *, keep_strings: bool
) -> list[Json]:
    """Put back, ahead of each reply, the notes that it was shown."""
    rebuilt: list[Json] = []
    turn_start = 0
    for index, message in enumerate(messages):
        if notes.get(index):
            rebuilt[turn_start:] = with_notes(rebuilt[turn_start:], notes[index], keep_strings=keep_strings)
        rebuilt.append(message)
        if message.get("role") in ("user", "tool"):
            turn_start = len(rebuilt) - 1
    return rebuilt


def stripped(message: Json) -> Json:
    bare = {name: value for name, value in message.items() if name not in _CHAT_FIELDS}
    if isinstance(bare.get("content"), list):
        bare["content"] = [part for part in parts_of(bare) if part.get("type") not in THINKING_KINDS]
    return bare


def has_content(message: Json) -> bool:
    """False for a reply that held nothing but the thinking that was stripped."""
    return message.get("content") != [] or len(message) > 2


def with_betas(header: str, betas: Sequence[str]) -> str:
    """An `anthropic-beta` header with these values added."""
    return ",".join(dict.fromkeys(filter(None, [*map(str.strip, header.split(",")), *betas])))


def with_drop_block(fields: Json) -> Json:
    thinking = fields["thinking"] if isinstance(fields.get("thinking"), dict) else {"type": "adaptive"}
    return fields | {"thinking": thinking | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}}


def _thinking_of(message: Json) -> list[Json]:
    for name in _SIGNED_CHAT_FIELDS:
        if isinstance(blocks := message.get(name), list):
            return [block for block in blocks if isinstance(block, dict)]
    return [part for part in parts_of(message) if part.get("type") in THINKING_KINDS]
