"""What the providers document about each model, kept apart from the gateway's table so as to judge it."""

import re
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from warmline_cli.simulator.prompt import FIVE_MINUTES, HALF_HOUR

Caching = Literal["markers", "breakpoints", "automatic", "none"]


class Facts(Struct, frozen=True):
    maker: str = ""
    caching: Caching = "automatic"
    min_tokens: int = 1024
    step: int = 128  # Tokens between automatic entries.
    lifetime: int = FIVE_MINUTES
    context_window: int = 128_000
    system_messages: Literal["refused", "ignored", "followed"] = "refused"  # In mid-conversation.
    keeps_thinking: bool = True  # Or a new question removes the earlier thinking from the prompt.
    binds_thinking: bool = False
    takes_prefill: bool = True
    takes_sampling: bool = True


_CLAUDE = "claude|opus|sonnet|haiku|fable|mythos"

# A word of the name, a version, and what holds from that version on. Later rows win.
_TABLE: list[tuple[str, float, dict[str, Any]]] = [
    (_CLAUDE, 0, {"maker": "anthropic", "caching": "markers", "context_window": 200_000}),
    ("opus|sonnet|haiku", 3, {"keeps_thinking": False}),
    ("opus|haiku", 4.5, {"min_tokens": 4096}),
    ("opus", 4.5, {"keeps_thinking": True}),
    (_CLAUDE, 4.6, {"keeps_thinking": True, "takes_prefill": False}),
    ("opus", 4.7, {"min_tokens": 2048, "takes_sampling": False}),
    ("opus", 4.8, {"min_tokens": 1024, "system_messages": "followed"}),
    (_CLAUDE, 5, {"min_tokens": 512, "system_messages": "followed", "takes_sampling": False}),
    ("sonnet", 5, {"min_tokens": 1024, "system_messages": "ignored"}),
    ("fable|mythos", 5.1, {"binds_thinking": True}),
    (_CLAUDE, 5.5, {"min_tokens": 512, "system_messages": "followed", "binds_thinking": True}),
    ("gpt", 5.5, {"step": 2048}),
    ("gpt", 5.6, {"caching": "breakpoints", "lifetime": HALF_HOUR}),
    ("gemini", 0, {"min_tokens": 4096}),
    ("gemini", 2.5, {"min_tokens": 2048}),
    ("gemini", 3, {"min_tokens": 4096}),
    ("qwen", 0, {"maker": "alibaba", "caching": "markers"}),
]


@lru_cache(maxsize=1024)
def facts_for(model: str) -> Facts:
    name = model.lower().rpartition("/")[2]
    found = re.search(r"(?<!\d)(\d)(?:[-._](\d))?(?![\db])", name)  # Neither a date nor a size.
    version = float(f"{found[1]}.{found[2] or 0}") if found else 0
    rows = (row for word, since, row in _TABLE if version >= since and re.search(word, name))
    return Facts(**{fact: value for row in rows for fact, value in row.items()})
