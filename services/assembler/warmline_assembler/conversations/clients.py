"""What clients reveal about a request: what it answers, or that it belongs to no conversation."""

import re
from bisect import bisect_left
from hashlib import sha256
from itertools import islice

from warmline.prompt.blocks import THINKING_KINDS, Prompt, parts_of
from warmline.prompt.owner import SESSION_IN_USER_ID

_OCCASION_BLOCKS = 8  # Not the whole history, whose start a client may drop.

# Front ends ask for titles, tags and follow-ups with a one-off prompt that opens in one of these ways.
_SIDE_TASK = re.compile(
    r"^\s*### Task:|<chat_history>|\btitle\b[^.\n]{0,60}\b(chat|conversation)\b"
    r"|\b(chat|conversation)\b[^.\n]{0,60}\btitle\b|(对话|会话|聊天)[^。\n]{0,30}标题",
    re.IGNORECASE,
)
_SIDE_TASK_WORDS = ("task:", "chat_history", "title", "标题")  # Far quicker to rule out than the pattern.
_SIDE_TASK_REACH = 400


def occasion_of(prompt: Prompt, reply: int) -> bytes:
    """A hash of the end user, and of what was last said before the message at `reply`."""
    match prompt.fields:
        case {"metadata": {"user_id": str(user)}} | {"safety_identifier": str(user)} | {"user": str(user)}:
            user = SESSION_IN_USER_ID.sub("", user)  # A resumed conversation gets a new one.
        case _:
            user = ""
    blocks = prompt.history
    before = (blocks[at] for at in reversed(range(bisect_left(blocks, reply, key=lambda each: each.message))))
    said = islice((block.digest for block in before if block.kind not in THINKING_KINDS), _OCCASION_BLOCKS)
    return sha256(b"".join(said) + user.encode(errors="replace")).digest()


def is_side_request(prompt: Prompt) -> bool:
    if len(prompt.messages) != 1:
        return False
    match prompt.fields:
        case {"response_format": {"type": "json_object" | "json_schema"}} | {
            "output_config": {"format": dict()}
        }:
            return True
        case {"tool_choice": {"type": "tool" | "function"}} | {"max_tokens": 0 | 1}:
            return True
    openings = (
        part.get("text") for message in (*prompt.system, *prompt.messages) for part in parts_of(message)[:1]
    )
    return any(_names_a_side_task(str(text)[:_SIDE_TASK_REACH].lower()) for text in openings)


def _names_a_side_task(opening: str) -> bool:
    return any(map(opening.__contains__, _SIDE_TASK_WORDS)) and _SIDE_TASK.search(opening) is not None
