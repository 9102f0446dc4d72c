"""What clients reveal about a request: what it answers, or that it belongs to no conversation."""

import re
from bisect import bisect_left
from hashlib import sha256
from itertools import islice

from warmline.prompt.outline import Outline

_OCCASION_BLOCKS = 8  # Not the whole history, whose start a client may drop.

# Front ends ask for titles, tags and follow-ups with a one-off prompt that opens in one of these ways.
_SIDE_TASK = re.compile(
    r"^\s*### Task:|<chat_history>|\btitle\b[^.\n]{0,60}\b(chat|conversation)\b"
    r"|\b(chat|conversation)\b[^.\n]{0,60}\btitle\b|(对话|会话|聊天)[^。\n]{0,30}标题",
    re.IGNORECASE,
)
_SIDE_TASK_WORDS = ("task:", "chat_history", "title", "标题")  # Far quicker to rule out than the pattern.
_SIDE_TASK_REACH = 400


def occasion_of(prompt: Outline, reply: int) -> bytes:
    """A hash of the end user, and of what was last said before the message at `reply`."""
    blocks = prompt.history
    before = (blocks[at] for at in reversed(range(bisect_left(blocks, reply, key=lambda each: each.message))))
    said = islice((block.digest for block in before if block.kind != "thinking"), _OCCASION_BLOCKS)
    return sha256(b"".join(said) + prompt.traits.end_user.encode(errors="replace")).digest()


def is_side_request(prompt: Outline) -> bool:
    if prompt.messages != 1:
        return False
    traits, openings = prompt.traits, (*prompt.texts[:1], prompt.traits.opening)
    is_named = any(_names_a_side_task(text[:_SIDE_TASK_REACH].lower()) for text in openings)
    return traits.wants_data or traits.wants_no_reply or is_named


def _names_a_side_task(opening: str) -> bool:
    return any(map(opening.__contains__, _SIDE_TASK_WORDS)) and _SIDE_TASK.search(opening) is not None
