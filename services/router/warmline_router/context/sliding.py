"""Tells a client's sliding window from a user's deletions and edits, by two requests in a row.

One cut proves nothing, since a user may delete the oldest messages too. So a window is believed from its
second cut in the same place, while each comes with a new turn and takes no more than that turn needed.
"""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from warmline.prompt.blocks import Block, digests_of, tokens_in

_UNSETTLED_BLOCKS = 8  # Notes and closing instructions move about this near the end.
_TELLING_BLOCKS, _TELLING_TOKENS = 3, 200  # Too much for another conversation to share.
_MOST_TRIES = 16  # A history may say "continue" any number of times.
_SLACK = 1.05  # The client counts tokens in its own way.


class Overlap(NamedTuple):
    """The earlier history is the later one's `opening` blocks, `dropped` others, and then goes on alike."""

    opening: int
    dropped: int


class Window(NamedTuple):
    """What a client's last cut showed: its place, and a history that was too large to send."""

    opening: int
    tokens: int
    messages: int


def overlap_of(
    before: Sequence[Block], now: Sequence[Block], window: Window | None, *, is_named: bool
) -> Overlap | None:
    """`None` if more than the start has changed, or if too little says that these are one conversation."""
    pairs = zip(before, now, strict=False)
    alike = sum(1 for _ in takewhile(lambda pair: pair[0].digest == pair[1].digest, pairs))
    openings = [window.opening, alike] if window and window.opening < alike else [alike]
    for opening in openings:
        if opening == len(now) or len(_replies(now[:opening])) > 1:  # An opening is a line and a greeting.
            continue
        resumes = (at for at in range(opening, len(before)) if before[at].digest == now[opening].digest)
        for start in islice(resumes, _MOST_TRIES):
            if _goes_on(before[start:], now[opening:], least_tokens=0 if is_named else _TELLING_TOKENS):
                return Overlap(opening, start - opening)
    return None


def window_after(
    before: Sequence[Block], now: Sequence[Block], overlap: Overlap, window: Window | None
) -> Window | None:
    """`None` if the client seems to have none: it has outgrown it, or the cut looks like the user's."""
    opening, count = overlap
    tokens, messages = tokens_in(now), _messages(now)
    if not count:
        is_outgrown = window and tokens > window.tokens * _SLACK and messages > window.messages
        return None if is_outgrown else window
    dropped = before[opening : opening + count]
    has_new_turn = len(_replies(now[opening:])) > len(_replies(before[opening + count :]))
    would_overflow = (tokens + tokens_in(_last_exchange(dropped))) * _SLACK >= tokens_in(before)
    if has_new_turn and (would_overflow or messages + 1 >= _messages(before)):
        return Window(opening, tokens + tokens_in(dropped), messages + _messages(dropped))
    return None


def seam(before: Sequence[Block], now: Sequence[Block], overlap: Overlap) -> tuple[int, int] | None:
    """The first message that both have whole, by its number in each. An opening line may be part of one."""
    opening, dropped = overlap
    for at in range(opening, min(len(now), len(before) - dropped)):
        if before[at + dropped].digest != now[at].digest:
            break
        if _starts_message(before, at + dropped) and _starts_message(now, at):
            return before[at + dropped].message, now[at].message
    return None


def _goes_on(before: Sequence[Block], now: Sequence[Block], least_tokens: int) -> bool:
    settled = before[: max(_TELLING_BLOCKS, len(before) - _UNSETTLED_BLOCKS, len(before) // 2)]
    if len(settled) < _TELLING_BLOCKS or digests_of(settled) != digests_of(now[: len(settled)]):
        return False
    rest = {block.digest for block in now[len(settled) :]}
    unsettled = before[len(settled) :]
    if any(block.role == "assistant" and block.digest not in rest for block in _answered(unsettled)):
        return False
    return tokens_in([*settled, *(block for block in unsettled if block.digest in rest)]) >= least_tokens


def _answered(blocks: Sequence[Block]) -> Sequence[Block]:
    """Without a prefill."""
    return blocks[: max((at + 1 for at, block in enumerate(blocks) if block.role != "assistant"), default=0)]


def _last_exchange(blocks: Sequence[Block]) -> Sequence[Block]:
    turns = (at for at, block in enumerate(blocks[:-1]) if block.role == "user" and not block.is_result)
    return blocks[max(turns, default=0) :]


def _replies(blocks: Sequence[Block]) -> set[int]:
    return {block.message for block in blocks if block.role == "assistant"}


def _messages(blocks: Sequence[Block]) -> int:
    return blocks[-1].message - blocks[0].message + 1


def _starts_message(blocks: Sequence[Block], at: int) -> bool:
    return not at or blocks[at - 1].message != blocks[at].message
