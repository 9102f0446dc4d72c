"""Learns how much of a request is still there on the next turn."""

from array import array
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from warmline_assembler.conversations.records import Changes, common_start

T = TypeVar("T")

_REMEMBERED_TURNS = 8
_FADE = 0.75
_DEEPEST_NOTE = 40


def with_history_change(changes: Changes, before: "array[int]", now: "array[int]", kept: int) -> Changes:
    """Count a turn that started with only `kept` blocks of the history before it."""
    lost = len(before) - kept
    if lost > min(kept, _DEEPEST_NOTE) and not _has_moved_on(before, now, kept):
        return replace(changes, slides=_then(changes.slides, True), slides_after=kept)
    return replace(changes, slides=_then(changes.slides, False), depths=_then(changes.depths, lost))


def with_slide_excused(changes: Changes) -> Changes:
    """Count a turn from which the caller will hold the history's start still."""
    return replace(changes, slides=_then(changes.slides, False))


def past_summary(before: "array[int]", now: "array[int]", cut: int) -> tuple["array[int]", "array[int]", int]:
    """Both histories from `now[cut]` on, and what they share there. Trimming ahead of that costs nothing."""
    live = now[cut:]
    tails = (before[at:] for at, block in enumerate(before) if block == live[0])
    tail = max(tails, key=lambda tail: common_start(tail, live), default=before)
    return tail, live, common_start(tail, live)


def with_head_change(changes: Changes, kept: int | None) -> Changes:
    """Count a turn whose tools, system and settings matched up to block `kept`; `None` if all did."""
    recent = _then(changes.head_changes, kept is not None)
    return replace(changes, head_changes=recent, head_kept=changes.head_kept if kept is None else kept)


def head_survival(changes: Changes) -> float:
    return 1 - _rate(changes.head_changes)


def history_holds(changes: Changes) -> float:
    # One deep cut is an edit or the client's own compaction. Only a second makes it a habit.
    return 1 - _rate(changes.slides) if sum(changes.slides) > 1 else 1.0


def history_survival(changes: Changes, length: int) -> dict[int, float]:
    """Where next turn may cut a history of `length` blocks, and the chance that it gets that far."""
    holds = history_holds(changes)
    survival = {min(length, changes.slides_after): 1.0} if holds < 1 else {}
    for depth in sorted({0, *changes.depths}, reverse=True):
        deeper = _rate([each > depth for each in changes.depths], benefit_of_doubt=0.25)
        survival.setdefault(max(0, length - depth), holds * (1 - deeper))
    return survival


def _has_moved_on(before: "array[int]", now: "array[int]", position: int) -> bool:
    """The block at this position is a note that now stands later, behind the one that followed it."""
    return (
        before[position] in now[position + 1 :]
        and before[position + 1 : position + 2] == now[position : position + 1]
    )


def _rate(events: Sequence[bool], benefit_of_doubt: float = 1.0) -> float:
    """How often something happened, counting recent turns most."""
    happened, total = 0.0, benefit_of_doubt
    for event in events:
        happened, total = happened * _FADE + event, total * _FADE + 1
    return happened / total


def _then(recent: tuple[T, ...], event: T) -> tuple[T, ...]:
    return (*recent[1 - _REMEMBERED_TURNS :], event)
