"""An assistant message as the blocks of the reply that it once was.

Chat keeps thinking, text and calls apart, but Claude refuses thinking that has moved. So thinking that did
not open its reply is given an `id` that says how much text and how many calls came before it.
"""

import re

from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.shapes import as_text, optional, optional_objects, required
from warmline.dialects.translate.content import content_blocks, mark_last, text_block
from warmline.dialects.typed import arguments_in
from warmline.errors import InvalidRequest
from warmline.jsonio import Json

LEGACY_CALL_ID = "function_call"  # Such a call has no id of its own.
_PLACE = re.compile(r"after-(\d{1,9})-characters-(\d{1,9})-calls")


def thinking_place(characters: int, calls: int) -> Json:
    return {"id": f"after-{characters}-characters-{calls}-calls"} if characters or calls else {}


def assistant_blocks(message: Json) -> list[Json]:
    if message.get("audio"):
        raise InvalidRequest("`audio` cannot be sent to a Messages upstream")
    spoken = content_blocks(message)
    if refusal := optional(message, "refusal", str):
        spoken += content_blocks({"content": refusal})
    calls = [_tool_use(call) for call in optional_objects(message, "tool_calls")]
    if not calls and (function := optional(message, "function_call", dict)):
        calls = [_tool_use({"id": LEGACY_CALL_ID, "function": function})]
    if any(block["type"] in THINKING_TYPES for block in spoken):
        return spoken + calls
    return _interleaved(_thoughts(message), spoken, calls)


def _interleaved(thoughts: list[tuple[str, Json]], spoken: list[Json], calls: list[Json]) -> list[Json]:
    blocks: list[Json] = []
    said = made = 0
    for place, thought in thoughts:
        characters, count = map(int, found.groups()) if (found := _PLACE.match(place)) else (0, 0)
        if spoken and characters > said:
            before, spoken = _split(spoken, characters - said)
            blocks += before
            said = characters if before else said
        blocks += [*calls[made:count], thought]
        made = max(made, count)
    return blocks + spoken + calls[made:]


def _split(spoken: list[Json], length: int) -> tuple[list[Json], list[Json]]:
    text = as_text(spoken[0].get("text"))
    before, after = text[:length], text[length:]
    if not after.strip():
        return spoken[:1], spoken[1:]
    if not before.strip():
        return [], spoken
    return [text_block(before)], [spoken[0] | {"text": after}, *spoken[1:]]


def _thoughts(message: Json) -> list[tuple[str, Json]]:
    """Each with its place. Only signed thinking can be replayed, and only Claude's own."""
    details = optional_objects(message, "reasoning_details")
    if blocks := optional_objects(message, "thinking_blocks"):
        details = [_as_detail(block) | {"index": index} for index, block in enumerate(blocks)]
    thoughts: list[tuple[str, Json]] = []
    fragments: list[str] = []  # A client may replay a streamed block in pieces, the signature last.
    index, place = None, ""
    for detail in details:
        if not (optional(detail, "format", str) or "anthropic").startswith("anthropic"):
            continue
        if detail.get("index") != index:
            fragments, index, place = [], detail.get("index"), ""
        place = as_text(detail.get("id")) or place
        if detail.get("type") == "reasoning.encrypted" and (data := optional(detail, "data", str)):
            thoughts.append((place, {"type": "redacted_thinking", "data": data}))
        elif detail.get("type") == "reasoning.text":
            fragments.append(optional(detail, "text", str) or "")
            if signature := optional(detail, "signature", str):
                thinking = "".join(fragments)
                thoughts.append((place, {"type": "thinking", "thinking": thinking, "signature": signature}))
                fragments = []
    return thoughts


def reasoning_detail(block: Json, index: int) -> Json:
    """OpenRouter's form, which Chat clients know to send back."""
    return {**_as_detail(block), "format": "anthropic-claude-v1", "index": index}


def _as_detail(block: Json) -> Json:
    if block.get("type") == "redacted_thinking":
        return {"type": "reasoning.encrypted", "data": as_text(block.get("data"))}
    detail = {"type": "reasoning.text", "text": as_text(block.get("thinking"))}
    if signature := as_text(block.get("signature")):
        detail["signature"] = signature
    return detail


def _tool_use(call: Json) -> Json:
    if function := optional(call, "custom", dict):
        arguments = {"input": required(function, "input", str)}
    else:
        function = required(call, "function", dict)
        arguments = arguments_in(function.get("arguments"))
    call_id, name = optional(call, "id", str) or "", required(function, "name", str)
    block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
    mark_last([block], call.get("cache_control"))
    return block
