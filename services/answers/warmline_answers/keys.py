"""What makes two requests the same request.

Everything is part of the key, unknown fields included, but for what cannot change the answer: streaming,
cache markers, JSON spacing, the order of top-level fields, and text written as a string or as a block.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from hashlib import sha256
from typing import Any

from warmline.jsonio import Json, dumps
from warmline.prompt.blocks import MARKER_FIELDS, Prompt, parts_of
from warmline.v1.answers_pb2 import LookupRequest
from warmline.v1.common_pb2 import DIALECT_CHAT

_NOT_PARAMETERS = frozenset({"messages", "stream", "stream_options", "cache_control"})
# Retrieved passages and volatile text share a block with the question, on lines or in tags of their own.
_UP_TO_QUESTION = re.compile(r".*(?:\n|</[\w-]{1,64}>)\s*", re.DOTALL)


@dataclass(frozen=True)
class Identity:
    question: str  # The last line of a request that ends with the user's text. Otherwise empty.
    setting: str  # A hash of all the rest.


def identify(request: LookupRequest, prompt: Prompt, profile: str) -> Identity:
    blocks, lead_in, question = prompt.blocks, "", ""
    if (text := _final_text(prompt)) is not None:
        found = _UP_TO_QUESTION.match(text.rstrip())
        blocks, lead_in = blocks[:-1], found[0] if found else ""
        question = text[len(lead_in) :]
    is_chat = prompt.dialect == DIALECT_CHAT
    in_blocks = _NOT_PARAMETERS | ({"tools"} if is_chat else {"tools", "system"})
    parameters = [(name, _plain(prompt.fields[name])) for name in sorted(prompt.fields.keys() - in_blocks)]
    setting = (
        [
            is_chat,
            request.upstream,
            profile,
            request.version,
            sorted(set(request.tags)),
            list(request.context),
        ],
        [parameters, len(prompt.messages), [(block.message, block.digest) for block in blocks], lead_in],
    )
    return Identity(question, sha256(dumps(setting)).hexdigest())


def links_to_content(prompt: Prompt) -> bool:
    """Whether a picture or document is given by address. What lies there can change, and is never fetched."""
    return any(_is_link(part) for message in prompt.system + prompt.messages for part in parts_of(message))


def _is_link(part: Json) -> bool:
    match part:
        case {"source": {"type": "url"}}:
            return True
        case {"type": "tool_result"}:
            return any(map(_is_link, parts_of(part)))
        case {"source": {"type": "content"} as source}:
            return any(map(_is_link, parts_of(source)))
        case {"type": str(kind)} if kind.endswith("_url"):
            address = part[kind].get("url") if isinstance(part.get(kind), dict) else part.get(kind)
            return not str(address).startswith("data:")
        case {"file": {"file_data": str(data)}}:
            return data.startswith(("http:", "https:"))
    return False


def _final_text(prompt: Prompt) -> str | None:
    last = prompt.history[-1] if prompt.history else None
    if last is None or (last.role, last.kind, last.message) != ("user", "text", len(prompt.messages) - 1):
        return None
    parts = parts_of(prompt.messages[-1])
    match parts[-1] if parts else None:
        case {"type": "text", "text": str(text), **others} if others.keys() <= set(MARKER_FIELDS):
            return text
    return None


def _plain(value: Any) -> Any:
    """0.0 is 0, and 0.70 is 0.7."""
    if isinstance(value, Decimal):
        number = float(value)
        return int(number) if number.is_integer() else number
    return value
