"""Puts a request's text in order, from least to most changeable. Markers come later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from warmline.dialects import thinking
from warmline.prompt.blocks import Prompt, fingerprint
from warmline.prompt.notes import Note, fenced, labelled, normalised, note_position
from warmline.v1.assembler_pb2 import UNBIND_DROP_BLOCK, UNBIND_STRIP
from warmline.v1.common_pb2 import (
    DIALECT_CHAT,
    EDIT_ADDED_DAILY,
    EDIT_APPLIED_SUMMARY,
    EDIT_DROPPED_THINKING,
    EDIT_MOVED_SYSTEM_LINES,
    EDIT_PLACED_VOLATILE,
    EDIT_REPLAYED_INJECTIONS,
    EDIT_RESPELT_SYSTEM,
    EDIT_SORTED_TOOLS,
    AppliedSummary,
    Edit,
)
from warmline_assembler.conversations.memory import Memory, Past
from warmline_assembler.conversations.records import SystemMemory, id_of, id_of_all, ids_of
from warmline_assembler.layout import head
from warmline_assembler.moving.rearrange import move_changing
from warmline_assembler.moving.volatility import Moment
from warmline_assembler.turn import Turn

_DAILY_UPDATE = "This replaces the daily content given earlier:"


class Injected(msgspec.Struct, frozen=True):
    """The stored text that earlier turns of this conversation were sent with."""

    notes: Mapping[int, Sequence[Note]]  # By the reply that they led to.
    daily: str


@dataclass(slots=True)
class Layout:
    prompt: Prompt  # Without this turn's notes.
    notes: list[Note] = field(default_factory=list)
    edits: list[Edit.ValueType] = field(default_factory=list)
    persona: bytes = b""  # A fingerprint of the system text that stays.
    daily: str = ""
    summary: AppliedSummary = field(default_factory=AppliedSummary)
    left_out: frozenset[int] = frozenset()  # Of the client's messages.

    @property
    def note_tokens(self) -> int:
        return sum(note.tokens for note in self.notes)


def lay_out(turn: Turn, past: Past, memory: Memory, injected: Injected) -> Layout:
    conversation, layout = memory.conversation, Layout(turn.prompt)
    if turn.request.unbind or turn.tagged or turn.typed or injected.notes:
        conversation.as_sent = False
    elif past.earlier is None:
        conversation.as_sent = bool(turn.signatures)  # It began without us.
    is_warm = past.earlier is not None and any(entry.expires_at > turn.now for entry in conversation.entries)

    if turn.may_rearrange and not conversation.as_sent:
        _sort_tools(layout, turn, memory)
        if not (turn.classic or _notes_would_pile_up(turn, past)):
            _move_changing_text(layout, turn, past, memory, is_warm)
    layout.persona = fingerprint(layout.prompt.system_blocks)
    _place_volatile(layout, turn)
    _choose_summary(layout, turn, memory)
    if not conversation.as_sent:
        is_held = bool(turn.signatures) or (is_warm and layout.summary.id == conversation.summary)
        _choose_daily(layout, turn, memory, injected.daily if is_held and past.earlier else None)
    _rebuild_history(layout, turn, memory, injected)

    additions = [text for text in (layout.daily, layout.summary.text) if text]
    if layout.notes and note_position(layout.prompt.messages) is None:
        additions, layout.notes = additions + [note.text for note in layout.notes], []
    if additions:
        system = head.with_blocks(layout.prompt.system, additions, keep_strings=turn.rules.keeps_strings)
        layout.prompt = layout.prompt.with_(system=system)
    conversation.summary = layout.summary.id
    conversation.has_notes |= bool(layout.notes) and turn.rules.profile.binds_thinking
    return layout


def _sort_tools(layout: Layout, turn: Turn, memory: Memory) -> None:
    if len(turn.prompt.tools) < 2:
        return
    order = ids_of(turn.prompt.tool_blocks)
    before, now = memory.conversation.tool_order, (id_of_all(order), sum(order) % 2**64)
    memory.conversation.tool_order = now
    if before and before[0] != now[0] and before[1] == now[1]:  # The same tools, in another order.
        memory.prompt_history.shuffles_tools = True
    if memory.prompt_history.shuffles_tools or not turn.prompt.marks_itself:
        layout.prompt = head.with_sorted_tools(turn.prompt)
        if layout.prompt is not turn.prompt:
            layout.edits.append(EDIT_SORTED_TOOLS)


def _move_changing_text(layout: Layout, turn: Turn, past: Past, memory: Memory, is_warm: bool) -> None:
    conversation, shared = memory.conversation, memory.prompt_history
    moment = Moment(conversation.turns, past.is_next_turn, is_cold=not (is_warm or turn.signatures))
    before = SystemMemory() if past.is_opening else conversation.system
    result = move_changing(turn.system, before, shared.system, moment)
    conversation.system, shared.system = result.memory, result.shared
    if result.texts:
        layout.prompt = layout.prompt.with_(system=head.with_texts(turn.prompt.system, result.texts))
        layout.edits.append(
            EDIT_MOVED_SYSTEM_LINES if result.moved or result.memory.marks else EDIT_RESPELT_SYSTEM
        )
    if result.moved:
        layout.notes.append(_note_from_system(turn, result.text))


def _notes_would_pile_up(turn: Turn, past: Past) -> bool:
    """Where thinking is bound and replayed, every note stays in the history, unless the host can hide it."""
    if turn.rules.scoped_notes or not turn.rules.profile.binds_thinking:
        return False
    return bool(turn.signatures) or (
        past.history.last_reply < 0 and thinking.is_requested(turn.prompt.fields)
    )


def _place_volatile(layout: Layout, turn: Turn) -> None:
    if not (turn.tagged or turn.typed):
        return
    layout.edits.append(EDIT_PLACED_VOLATILE)
    if turn.rules.system_notes and not turn.classic:
        notes = [_note_from_system(turn, *turn.tagged), Note(fenced(turn.typed))]
    else:
        notes = [Note(labelled(*turn.tagged, *map(normalised, turn.typed)), leading=turn.classic)]
    layout.notes += [note for note in notes if note.text]


def _note_from_system(turn: Turn, *texts: str) -> Note:
    """Labelled as a system message too: the newest word from the operator must not be a recalled page's."""
    return Note(labelled(*texts), as_system=turn.rules.system_notes, scoped=turn.rules.scoped_notes)


def _choose_summary(layout: Layout, turn: Turn, memory: Memory) -> None:
    summary = turn.request.context.summary
    # A first summary costs the thinking that follows it, which an open tool round still needs.
    if summary.text and (memory.conversation.summary or not (turn.signatures and turn.in_tool_round)):
        layout.summary, layout.left_out = summary, frozenset(summary.replaced_messages)
        layout.edits.append(EDIT_APPLIED_SUMMARY)


def _choose_daily(layout: Layout, turn: Turn, memory: Memory, held: str | None) -> None:
    """`held` is the text that a warm or bound prefix has, which stays. Today's then follows the history."""
    today = turn.request.context.daily
    if today and (turn.prompt.marks_itself or memory.conversation.is_side_request):
        today = ""
    layout.daily = today if held is None else held
    memory.conversation.daily = f"{id_of(layout.daily):016x}" if layout.daily else ""
    if today and today != layout.daily:
        layout.notes.append(_note_from_system(turn, f"{_DAILY_UPDATE}\n{today}" if layout.daily else today))
    if today or layout.daily:
        layout.edits.append(EDIT_ADDED_DAILY)


def _rebuild_history(layout: Layout, turn: Turn, memory: Memory, injected: Injected) -> None:
    conversation, messages = memory.conversation, turn.prompt.messages
    if turn.signatures or turn.request.unbind:
        _unbind_if_needed(layout, turn, memory, injected)
    conversation.stripped_messages = stripped = min(conversation.stripped_messages, len(messages))
    notes = {index: each for index, each in injected.notes.items() if each and index >= stripped}
    if not (stripped or notes or layout.left_out):
        return
    kept = [
        (index, thinking.stripped(message) if index < stripped else message)
        for index, message in enumerate(messages)
        if index not in layout.left_out
    ]
    by_position = {position: notes[index] for position, (index, _) in enumerate(kept) if index in notes}
    rebuilt = thinking.replayed(
        [message for _, message in kept], by_position, keep_strings=turn.rules.keeps_strings
    )
    layout.prompt = layout.prompt.with_(messages=list(filter(thinking.has_content, rebuilt)))
    if by_position:
        layout.edits.append(EDIT_REPLAYED_INJECTIONS)
        newest = by_position[max(by_position)]
        still_visible = {note for each in by_position.values() for note in each if _DAILY_UPDATE in note.text}
        layout.notes = [note for note in layout.notes if note.scoped or note not in (*newest, *still_visible)]


def _unbind_if_needed(layout: Layout, turn: Turn, memory: Memory, injected: Injected) -> None:
    conversation, unbind = memory.conversation, turn.request.unbind
    newest = max(turn.signatures, default=-1)
    had_notes = conversation.has_notes or (conversation.turns == 1 and bool(layout.notes))
    if layout.summary.id != conversation.summary:
        unbind = unbind or (UNBIND_DROP_BLOCK if turn.in_tool_round else UNBIND_STRIP)
    elif had_notes and newest >= conversation.stripped_messages and newest not in injected.notes:
        unbind = unbind or UNBIND_DROP_BLOCK
    if unbind == UNBIND_DROP_BLOCK and turn.prompt.dialect != DIALECT_CHAT:
        conversation.drops_thinking = True
    elif unbind:
        conversation.drops_thinking, conversation.stripped_messages = False, len(turn.prompt.messages)
    if unbind:
        layout.edits.append(EDIT_DROPPED_THINKING)
    if conversation.drops_thinking:
        layout.prompt = layout.prompt.with_(fields=thinking.with_drop_block(layout.prompt.fields))
