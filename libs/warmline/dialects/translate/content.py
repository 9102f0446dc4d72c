"""The content of one Chat message as Messages blocks."""

import base64
import re
from hashlib import sha256

from warmline import jsonio
from warmline.dialects.shapes import optional, optional_objects, required
from warmline.errors import InvalidRequest
from warmline.jsonio import Json

THINKING_TYPES = ("thinking", "redacted_thinking")
_NOT_IN_CALL_ID = re.compile(r"[^a-zA-Z0-9_-]")


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def content_blocks(message: Json) -> list[Json]:
    """Messages refuses blank text, so that is left out and its marker goes to the block before."""
    content = message.get("content")
    if isinstance(content, str):
        return [text_block(content)] if content and not content.isspace() else []
    blocks: list[Json] = []
    for part in optional_objects(message, "content"):
        if part.get("type") != "text":
            blocks += _other_blocks(part)
        elif (text := required(part, "text", str)) and not text.isspace():
            blocks.append({"type": "text", "text": text})
        if "cache_control" in part:
            mark_last(blocks, part["cache_control"])
    return blocks


def mark_last(blocks: list[Json], marker: object) -> None:
    if marker is None:
        return
    for block in reversed(blocks):
        if block["type"] not in THINKING_TYPES:
            block["cache_control"] = marker
            return


def assistant_blocks(message: Json) -> list[Json]:
    if message.get("audio") or message.get("function_call"):
        raise InvalidRequest("`audio` and `function_call` cannot be sent to a Messages upstream")
    blocks = content_blocks(message)
    if len(message) == 2 and "content" in message:
        return blocks
    if not any(block["type"] in THINKING_TYPES for block in blocks):
        blocks[:0] = _thinking_blocks(message)
    if refusal := optional(message, "refusal", str):
        blocks += content_blocks({"content": refusal})
    for call in optional_objects(message, "tool_calls"):
        blocks.append(_tool_use(call))
        mark_last(blocks, call.get("cache_control"))
    return blocks


def tool_result(message: Json) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": _call_id(required(message, "tool_call_id", str))}
    if blocks := content_blocks(message):
        result["content"] = message["content"] if isinstance(message["content"], str) else blocks
    for block in blocks:
        block.pop("cache_control", None)
    # Only the result itself may carry a marker, not the blocks inside it.
    parts = message["content"] if isinstance(message.get("content"), list) else []
    for source in (*parts, message):
        if source.get("cache_control") is not None:
            result["cache_control"] = source["cache_control"]
    return result


def _other_blocks(part: Json) -> list[Json]:
    match required(part, "type", str):
        case "refusal":
            return content_blocks({"content": required(part, "refusal", str)})
        case "image_url":
            image = part.get("image_url")
            url = image if isinstance(image, str) else required(required(part, "image_url", dict), "url", str)
            return [_attachment(url, "image")]
        case "file":
            return [_file(required(part, "file", dict))]
        case "input_audio" | "video_url":
            raise InvalidRequest("audio and video cannot be sent to a Messages upstream")
    # Some clients put Messages blocks in a Chat request. The upstream judges those.
    return [{key: value for key, value in part.items() if key != "cache_control"}]


def _file(file: Json) -> Json:
    block: Json
    if file_id := optional(file, "file_id", str):
        block = {"type": "document", "source": {"type": "file", "file_id": file_id}}
    else:
        data = required(file, "file_data", str)
        is_url = ":" in data[:8]
        block = _attachment(data if is_url else f"data:application/pdf;base64,{data}", "document")
    if (name := optional(file, "filename", str)) and block["type"] == "document":
        block["title"] = name
    return block


def _attachment(url: str, kind: str) -> Json:
    if url[:5].lower() != "data:":
        return {"type": kind, "source": {"type": "url", "url": url}}
    header, _, data = url.partition(",")
    media_type, *parameters = header[5:].lower().split(";")
    if "base64" not in parameters:
        raise InvalidRequest("a `data:` URL must be base64")
    if media_type.startswith("text/"):
        try:
            text = base64.b64decode(data).decode("utf-8-sig")
        except ValueError:
            raise InvalidRequest("a text file must be UTF-8, in base64") from None
        return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
    media_type = "image/jpeg" if media_type == "image/jpg" else media_type
    kind = "image" if media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def _thinking_blocks(message: Json) -> list[Json]:
    """Only signed thinking can be replayed, and only Claude's own."""
    if blocks := optional_objects(message, "thinking_blocks"):
        return [
            {
                key: block[key]
                for key in ("type", "thinking", "signature", "data")
                if block.get(key) is not None
            }
            for block in blocks
            if block.get("type") in THINKING_TYPES and (block.get("signature") or block.get("data"))
        ]
    fragments: list[str] = []  # A client may replay a streamed block in pieces, the signature last.
    blocks, index = [], None
    for detail in optional_objects(message, "reasoning_details"):
        if not (optional(detail, "format", str) or "anthropic").startswith("anthropic"):
            continue
        if detail.get("index") != index:
            fragments, index = [], detail.get("index")
        if detail.get("type") == "reasoning.encrypted":
            blocks.append({"type": "redacted_thinking", "data": required(detail, "data", str)})
        elif detail.get("type") == "reasoning.text":
            fragments.append(optional(detail, "text", str) or "")
            if signature := optional(detail, "signature", str):
                blocks.append({"type": "thinking", "thinking": "".join(fragments), "signature": signature})
                fragments = []
    return blocks


def _tool_use(call: Json) -> Json:
    function = required(call, "function", dict)
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        text = optional(function, "arguments", str) or ""
        try:
            arguments = jsonio.loads(text.strip().encode() or b"{}")
        except InvalidRequest:
            # A call cut off by the token limit stays in the history, and must not fail every later turn.
            arguments = {"arguments": text}
    call_id = _call_id(required(call, "id", str))
    return {"type": "tool_use", "id": call_id, "name": required(function, "name", str), "input": arguments}


def _call_id(call_id: str) -> str:
    """Other vendors' ids hold characters that Messages refuses. The hash keeps them distinct."""
    if call_id and not _NOT_IN_CALL_ID.search(call_id):
        return call_id
    return f"{_NOT_IN_CALL_ID.sub('_', call_id[:40])}_{sha256(call_id.encode()).hexdigest()[:12]}"
