"""Writes a finished plan out: the body to send, its headers, its block map, and the receipt for Observe."""

import msgspec

from warmline.dialects.thinking import DROP_BLOCK_BETA, with_betas
from warmline.prompt.blocks import Prompt, fingerprint, marker_of, without_marker
from warmline.prompt.notes import SCOPED_BETA, with_notes
from warmline.v1 import common_pb2 as pb
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline_assembler import pins
from warmline_assembler.conversations.clients import occasion_of
from warmline_assembler.conversations.records import Conversation, id_of
from warmline_assembler.layout.block_map import block_map
from warmline_assembler.learning.feedback import Receipt
from warmline_assembler.learning.verdicts import Expectation, cause_of_miss
from warmline_assembler.markers.draft import Draft
from warmline_assembler.markers.entries import Forecast
from warmline_assembler.markers.slots import Markers, in_block_form, markable_by, with_markers

_FAN_OUT_TOKENS = 2048  # Below this, waiting for another request's write costs more than it saves.


def respond(draft: Draft, markers: Markers, added: Markers, expected: Forecast) -> AssembleResponse:
    """`markers` are all that the request will carry, and `added` are ours among them."""
    turn, layout, conversation = draft.turn, draft.layout, draft.memory.conversation
    sent, is_marked = _marked(draft, added)
    if layout.notes:
        messages = with_notes(sent.messages, layout.notes, keep_strings=turn.rules.keeps_strings)
        sent = sent.with_(messages=messages)
    fields, pin = pins.pinned(
        sent.fields,
        turn.headers,
        turn.request.route,
        turn.rules.mode,
        tenant_pin=turn.tenant_pin,
        session_pin=f"wl-{id_of(turn.tenant_pin, conversation.session):016x}",
    )
    edits = layout.edits + [pb.EDIT_ADDED_MARKERS] * is_marked
    edits += [pb.EDIT_PINNED] * (fields is not sent.fields)
    if turn.rules.mode == pb.MODE_OR_BLOCKS and pb.TTL_1H in added.values():
        fields = pins.with_provider_preferred(fields, conversation.served_by)

    opening = _opening_hash(layout.prompt)
    return AssembleResponse(
        body=sent.with_(fields=fields).body if edits else turn.prompt.body,
        headers=_beta_header(draft),
        blocks=block_map(draft, markers),
        edits=edits,
        session=conversation.session,
        pin=pin,
        opening_hash=opening,
        added_ttl=max(added.values()) if is_marked and added else pb.TTL_NONE,
        lasting_blocks=draft.marks.lasting,
        lasting_messages=_lasting_messages(draft),
        turns_watched=conversation.turns_watched,
        history_shifts=sum(conversation.changes.slides) > 1,
        writes=[entry.prefix for entry in expected.written if entry.tokens >= _FAN_OUT_TOKENS and markers],
        reads=expected.hit.prefix if expected.hit else 0,
        expected=_with_plain_tokens(expected.usage, draft),
        needs_signature=conversation.has_notes,
        receipt=msgspec.msgpack.encode(_receipt(draft, expected, opening, is_marked=bool(markers))),
    )


def _marked(draft: Draft, added: Markers) -> tuple[Prompt, bool]:
    turn, prompt, notes = draft.turn, draft.layout.prompt, draft.layout.notes
    field = turn.rules.marker_field
    if field == "prompt_cache_breakpoint" and not prompt.marks_itself and turn.prices.offers:
        if len(prompt.blocks) in added and not notes:
            return prompt, False  # OpenAI's own implicit breakpoint is already in the right place.
        options = {"mode": "explicit"} | (prompt.fields.get("prompt_cache_options") or {})
        fields = prompt.fields | {"prompt_cache_options": options}
        return with_markers(prompt, added, field).with_(fields=fields), True
    if (notes or len(prompt.blocks) in added) and (automatic := marker_of(prompt.fields)):
        # Left at the top level, the client's marker would land on our notes, or clash with our lifetime.
        added = {markable_by(prompt, max(draft.marks.survival), turn.rules): automatic} | added
        prompt = prompt.with_(fields=without_marker(prompt.fields))
    if not added:
        return prompt, False
    prompt = with_markers(prompt, added, field or "cache_control")
    if field == "cache_control":
        prompt = prompt.with_(system=in_block_form(prompt.system), messages=in_block_form(prompt.messages))
    return prompt, True


def _lasting_messages(draft: Draft) -> int:
    """Counted in the client's messages, some of which a summary may have replaced."""
    prompt, marks = draft.layout.prompt, draft.marks
    if marks.lasting <= marks.head:
        return 0
    left_out = len(draft.turn.prompt.messages) - len(prompt.messages)
    return prompt.blocks[marks.lasting - 1].message + 1 + left_out


def _beta_header(draft: Draft) -> dict[str, str]:
    """The set of betas is part of the cache key, so one that a conversation has needed stays."""
    turn, conversation = draft.turn, draft.memory.conversation
    ours = [SCOPED_BETA] * (turn.rules.scoped_notes and conversation.has_notes)
    ours += [DROP_BLOCK_BETA] * conversation.drops_thinking
    return {"anthropic-beta": with_betas(turn.headers.get("anthropic-beta", ""), ours)} if ours else {}


def _opening_hash(prompt: Prompt) -> str:
    openings = (block for block in prompt.system_blocks + prompt.history[:64] if not block.message)
    return fingerprint(openings).hex()[:16]


def _with_plain_tokens(usage: pb.Usage, draft: Draft) -> pb.Usage:
    total = draft.prefixes.all_tokens + draft.layout.note_tokens
    usage.plain_tokens = total - usage.read_tokens - usage.write_5m_tokens - usage.write_1h_tokens
    return usage


def _receipt(draft: Draft, expected: Forecast, opening: str, *, is_marked: bool) -> Receipt:
    turn, layout = draft.turn, draft.layout
    conversation, earlier = draft.memory.conversation, draft.past.earlier
    opening_changed = earlier is not None and earlier.opening != opening
    cause, detail = cause_of_miss(turn, draft.past, conversation, opening_changed=opening_changed)
    can_mark = bool(turn.rules.marker_field)
    return Receipt(
        conversation=conversation.key,
        session=conversation.session,
        at=turn.now,
        route=turn.request.route.SerializeToString(),
        model=turn.prompt.model,
        shared_end=draft.marks.shared,
        entries=[entry.prefix for entry in expected.entries],
        estimate=layout.prompt.tokens + layout.note_tokens,
        bought_hour=expected.usage.write_1h_tokens > 0,
        notes=layout.notes if conversation.has_notes else None,
        occasion=occasion_of(turn.prompt, len(turn.prompt.messages)) if conversation.has_notes else b"",
        generation=turn.generation,
        expectation=Expectation(
            cause,
            detail,
            reusable_tokens=_reusable_tokens(earlier, cause),
            reads=expected.hit is not None,
            is_marked=can_mark and bool(expected.entries),
            lacks_markers=not can_mark and turn.rules.profile.takes_markers,
            was_withheld=can_mark and not is_marked,
            min_tokens=turn.rules.profile.min_tokens,
        ),
    )


def _reusable_tokens(earlier: Conversation | None, cause: pb.Verdict.ValueType) -> int:
    """What a sliding window loses counts as a miss, even once the planner has stopped writing it."""
    if earlier is None:
        return 0
    return earlier.tokens if cause == pb.VERDICT_WINDOW_SLIDING else earlier.lasting_tokens
