"""Claude Code opens its system prompt with a line for Anthropic's billing, which can change on any turn.

Anthropic removes that line. To any other vendor it is prompt text, ahead of all that could be cached.
"""

import re
from typing import Any

from warmline.jsonio import Json
from warmline.prompt.blocks import SYSTEM_ROLES

_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


def without_attribution(document: Json) -> Json:
    """Returns `document` itself if it has no such line."""
    for field in ("system", "instructions"):
        if (rest := _after_the_line(document.get(field))) is not None:
            return {
                name: value for name, value in (document | {field: rest}).items() if rest or name != field
            }
    for field in ("messages", "input"):
        match document.get(field):
            case [{"role": role, "content": content} as first, *others] if role in SYSTEM_ROLES:
                if (rest := _after_the_line(content)) is not None:
                    return document | {field: [first | {"content": rest}, *others] if rest else others}
    return document


def _after_the_line(content: Any) -> Any:
    match content:
        case str() if line := _LINE.match(content):
            return content[line.end() :]
        case [{"text": str(text)} as first, *others] if (rest := _after_the_line(text)) is not None:
            return [first | {"text": rest}, *others] if rest else others
    return None
