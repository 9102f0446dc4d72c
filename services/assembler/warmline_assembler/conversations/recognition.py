"""Finds the conversation and the system prompt that a request belongs to.

A wrong guess costs a miss at worst: nothing that is found here holds any text.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from heapq import nlargest
from typing import Any, TypeVar

import msgspec

from warmline.prompt.blocks import Block
from warmline.prompt.outline import Outline
from warmline.storage.records import TenantRecords
from warmline_assembler.conversations.records import (
    Conversation,
    PromptHistory,
    common_start,
    id_of,
    id_of_all,
    ids_of,
    unpack,
)
from warmline_assembler.moving.units import SystemText

T = TypeVar("T")

_ANCHORED_BLOCKS = 4
_PROBED_BLOCKS = 48  # A turn with many tool calls pushes the previous turn's last blocks this far back.
_ANCHORED_PIECES = 6
_CANDIDATES = 4
_CONVINCING_OVERLAP = 8


class Relation(IntEnum):
    """How a request relates to an earlier one, weakest first."""

    NONE = 0
    SIBLING = 1  # It starts alike, as with the same document and another question.
    EDIT = 2  # The same conversation, changed or wound back.
    NEXT_TURN = 3
    REPEAT = 4  # A reply is being regenerated.


class History(msgspec.Struct, frozen=True):
    """A request's history, reduced to what recognition needs. A prefill is no part of it."""

    blocks: Sequence[Block]
    ids: "array[int]"
    last_reply: int
    client_id: int
    system_id: int

    @staticmethod
    def of(prompt: Outline, client_id: int) -> "History":
        blocks = without_prefill(prompt.said)
        replies = (index for index in reversed(range(len(blocks))) if blocks[index].role == "assistant")
        system_id = id_of_all(ids_of(prompt.system))
        return History(blocks, ids_of(blocks), next(replies, -1), client_id, system_id)


class Match(msgspec.Struct, frozen=True):
    relation: Relation = Relation.NONE
    earlier: Conversation | None = None
    kept: int = 0  # The history blocks with which both requests start.


def conversation_anchors(conversation: Conversation) -> set[int]:
    ids = unpack(conversation.history)
    in_context = (last ^ conversation.system_id for last in ids[-1:])  # Many say "hi"; fewer to this prompt.
    return {*ids[:1], *ids[-_ANCHORED_BLOCKS:], *in_context, conversation.client_id} - {0}


def find_conversations(records: TenantRecords[Conversation], history: History) -> list[Match]:
    """Closest first."""
    in_context = (block ^ history.system_id for block in history.ids[-_ANCHORED_BLOCKS:])
    probes = {*history.ids[:1], *history.ids[-_PROBED_BLOCKS:], *in_context, history.client_id}
    candidates = _candidates(
        records, probes, lambda each: (each.system_id == history.system_id, each.seen_at)
    )
    matches = [_relate(earlier, history) for earlier in candidates]
    return sorted(matches, key=lambda match: (match.relation, match.kept), reverse=True)


def prompt_identity(prompt: Outline) -> int:
    """Without system text, the first words stand in: they tell title requests from chats."""
    if prompt.system:
        return id_of_all(ids_of(prompt.system))
    return id_of(sorted(ids_of(prompt.tools)), [prompt.traits.opening[:20]])


def prompt_anchors(identity: int, system: SystemText) -> tuple[int, ...]:
    """Its two ends too, since the longest pieces may all be lore."""
    longest = nlargest(_ANCHORED_PIECES, system.pieces, key=lambda piece: piece.end - piece.start)
    return (identity, *{piece.id for piece in (*longest, *system.pieces[:1], *system.pieces[-1:])})


def find_prompt_history(
    records: TenantRecords[PromptHistory], identity: int, system: SystemText
) -> PromptHistory | None:
    """Of the same system text, of one that is mostly the same, or of one whose lasting part is all here."""
    for key in records.find(identity):
        if prompt_history := records.get(key):
            return prompt_history
    sizes = {piece.id: piece.end - piece.start for piece in system.pieces}
    for prompt_history in _candidates(records, sizes, lambda each: each.uses.updated_at):
        kept = set(unpack(prompt_history.system.kept))
        if 2 * sum(sizes.get(piece, 0) for piece in kept) >= sum(sizes.values()):
            return prompt_history
        if prompt_history.system.places and kept <= sizes.keys():
            return prompt_history
    return None


def without_prefill(blocks: Sequence[Block]) -> Sequence[Block]:
    """The opening words of the coming reply, which would pass for a reply that never changes."""
    end = len(blocks)
    while end and blocks[end - 1].role == "assistant":
        end -= 1
    return blocks[:end] if 0 < end < len(blocks) else blocks


def _candidates(records: TenantRecords[T], probes: Iterable[int], tie_break: Callable[[T], Any]) -> list[T]:
    """The records that share the most probes. A probe that many share, such as "ok", counts for little."""
    votes: dict[str, float] = defaultdict(float)
    for keys in filter(None, map(records.find, probes)):
        for key in keys:
            votes[key] += 1 / len(keys)
    found = [(vote, record) for key, vote in votes.items() if (record := records.get(key))]
    found.sort(key=lambda pair: (pair[0], tie_break(pair[1])), reverse=True)
    return [record for vote, record in found[:_CANDIDATES] if vote >= found[0][0] / 8]


def _relate(earlier: Conversation, now: History) -> Match:
    before = unpack(earlier.history)
    kept = common_start(before, now.ids)
    if earlier.client_id == now.client_id:
        if kept == len(before) == len(now.ids):
            return Match(Relation.REPEAT, earlier, kept)
        if _is_next_turn(earlier, before, now, kept):
            return Match(Relation.NEXT_TURN, earlier, kept)
        # Strangers share a character card or examples, so an edit must share the whole first request.
        if kept >= earlier.first_length or (kept and now.client_id) or kept >= max(20, len(before) // 2):
            return Match(Relation.EDIT, earlier, kept)
    return Match(Relation.SIBLING, earlier, kept) if kept else Match()


def _is_next_turn(earlier: Conversation, before: "array[int]", now: History, kept: int) -> bool:
    if now.last_reply < 0:
        return False
    if (
        kept > earlier.last_reply
        and now.last_reply > earlier.last_reply
        and (kept == len(before) or kept > 1)
    ):
        return True
    closing = before[kept:]  # Sent again behind a new reply, it may well hold a scripted one.
    has_grown = 0 < kept < len(now.ids) - len(closing) and now.blocks[kept].role == "assistant"
    if has_grown and now.ids[-len(closing) :] == closing:
        return True
    # Something was dropped, moved or rewritten, so go by what the two still have in common.
    old, new = set(before), set(now.ids)
    shared = len(old & new)
    is_alike = shared >= min(_CONVINCING_OVERLAP, 0.4 * len(old)) or bool(now.client_id and shared)
    has_last_reply = earlier.last_reply < 0 or before[earlier.last_reply] in new
    was_answered = not set(before[earlier.last_reply + 1 :]).isdisjoint(now.ids[: now.last_reply])
    return is_alike and has_last_reply and (was_answered or now.ids[now.last_reply] not in old)
