"""The content of one Chat message as Messages blocks."""

import base64
import re

from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.shapes import optional, optional_objects, required
from warmline.errors import InvalidRequest
from warmline.jsonio import Json

_FILE_OPENINGS = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_TEXT_TYPE = re.compile(r"text/|.*[/+-](json|xml|yaml)$")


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


def tool_result(message: Json, call_id: str) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": call_id}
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
    if "\n" in data:  # Some encoders wrap their lines.
        data = "".join(data.split())
    data += "=" * (-len(data) % 4)
    media_type = _media_type_of(data) or media_type
    if _TEXT_TYPE.match(media_type):
        try:
            text = base64.b64decode(data).decode("utf-8-sig")
        except ValueError:
            raise InvalidRequest("a text file must be UTF-8, in base64") from None
        return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
    media_type = "image/jpeg" if media_type == "image/jpg" else media_type
    kind = "image" if media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def _media_type_of(data: str) -> str | None:
    """Messages refuses a file whose declared type is not that of its bytes."""
    try:
        opening = base64.b64decode(data[:16])
    except ValueError:
        return None
    return next((name for name, pattern in _FILE_OPENINGS.items() if re.match(pattern, opening)), None)
