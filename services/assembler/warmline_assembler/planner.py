"""One request's whole plan: learn from it, lay it out, mark it, pin it. Only `memory` is changed."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from warmline.notes import SCOPED_BETA, with_notes
from warmline.prompt import Prompt, fingerprint, marker_of, without_marker
from warmline.thinking import DROP_BLOCK_BETA, with_betas
from warmline.v1 import common_pb2 as pb
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline_assembler import churn, pins, strategy, timing
from warmline_assembler.block_map import block_map
from warmline_assembler.clients import is_side_request
from warmline_assembler.entries import Forecast, Prefixes, forecast, with_entries
from warmline_assembler.feedback import Receipt
from warmline_assembler.layout import Injected, Layout, lay_out
from warmline_assembler.markers import Markers, in_block_form, markable_by, own_markers, with_markers
from warmline_assembler.memory import Memory, Past
from warmline_assembler.records import Conversation, common_start, id_of, id_of_all, unpack
from warmline_assembler.strategy import Landmarks
from warmline_assembler.turn import Turn
from warmline_assembler.verdicts import Expectation, cause_of_miss

_FAN_OUT_TOKENS = 2048  # Below this, waiting for another request's write costs more than it saves.


@dataclass(frozen=True, slots=True)
class Plan:
    response: AssembleResponse
    daily: str  # The BP2 text in the prefix, which later turns may have to repeat.


def plan(turn: Turn, past: Past, memory: Memory, injected: Injected) -> Plan:
    conversation, habits, rules = memory.conversation, memory.habits, turn.rules
    _begin_turn(turn, past, memory)
    layout = lay_out(turn, past, memory, injected)
    known = conversation.entries + habits.entries
    prefixes = Prefixes(layout.prompt, turn.request.route.upstream, habits.token_ratio, known, turn.now)
    _learn_churn(turn, past, memory, layout, prefixes)
    marks = strategy.landmarks(turn, layout, memory, prefixes)

    if not past.is_retry and prefixes.tokens(len(prefixes.ids)) >= rules.profile.min_tokens:
        is_needed = prefixes.warm_end <= marks.shared
        timing.count_shared_use(memory, prefixes.identity(marks.shared), turn.now, is_needed=is_needed)
    added = strategy.added_markers(turn, past, memory, layout.prompt, prefixes, marks)
    markers = own_markers(layout.prompt)[0] | added
    # A provider that caches by itself acts as if the end of what lasts were marked.
    expected = forecast(
        prefixes, markers if rules.marker_field else {marks.lasting: pb.TTL_5M}, rules, turn.now
    )
    conversation.entries = with_entries(conversation.entries, expected.entries)
    habits.entries = with_entries(
        habits.entries, [each for each in expected.entries if each.blocks <= marks.shared]
    )

    response = _respond(turn, memory, layout, prefixes, marks, markers, added, expected)
    receipt = _receipt(turn, past, memory, layout, marks, bool(markers), expected, response)
    response.receipt = msgspec.msgpack.encode(receipt)
    conversation.opening, conversation.lasting_tokens = response.opening_hash, prefixes.tokens(marks.lasting)
    conversation.tokens = prefixes.tokens(len(prefixes.ids))
    conversation.lasting_history = len(past.history.ids) - (
        len(prefixes.ids) - max(marks.lasting, marks.head)
    )
    return Plan(response, layout.daily)


def _begin_turn(turn: Turn, past: Past, memory: Memory) -> None:
    conversation = memory.conversation
    if past.is_retry:
        for record in (conversation, memory.habits):
            record.entries = tuple(each for each in record.entries if each.written_at != conversation.seen_at)
    else:
        timing.count_return(
            memory, past, turn.now, brings_tool_result=past.is_next_turn and turn.in_tool_round
        )
        conversation.turns += 1
        timing.count_wait(memory, turn.now, turn.prompt.history)
    conversation.seen_at, conversation.failed, conversation.in_tool_round = (
        turn.now,
        False,
        turn.in_tool_round,
    )
    conversation.system_id = past.history.system_id
    conversation.is_side_request = is_side_request(turn.prompt)
    conversation.history, conversation.last_reply = past.history.ids.tobytes(), past.history.last_reply


def _learn_churn(turn: Turn, past: Past, memory: Memory, layout: Layout, prefixes: Prefixes) -> None:
    conversation, earlier, tools = memory.conversation, past.earlier, len(layout.prompt.tools)
    head, system = prefixes.ids[: prefixes.head], turn.prompt.system_blocks
    persona = (
        conversation.system.kept_lines if pb.EDIT_MOVED_SYSTEM_LINES in layout.edits else fingerprint(system)
    )
    conversation.head = head.tobytes()
    conversation.shape = (
        prefixes.model,
        id_of_all(head[:tools]),
        id_of_all(persona),
        id_of(conversation.daily),
        id_of(conversation.summary),
        prefixes.settings,
    )
    # Settings that take turns, such as thinking on and off, each keep a history of their own in the cache.
    has_known_settings = prefixes.settings in conversation.settings_seen
    if not has_known_settings:
        conversation.settings_seen = (*conversation.settings_seen[-2:], prefixes.settings)
    if earlier is None or not past.is_next_turn:
        return
    habit = churn.with_history_change(
        conversation.churn, unpack(earlier.history), past.history.ids, past.match.kept
    )
    if conversation.system.volatile_places != earlier.system.volatile_places:
        habit = replace(habit, head_changes=())  # Their cause has just been moved out of the way.
    elif conversation.shape[:3] != earlier.shape[:3]:
        habit = churn.with_head_change(habit, common_start(unpack(earlier.head), head))
    else:
        habit = churn.with_head_change(habit, None if has_known_settings else len(head))
    conversation.churn = habit
    memory.habits.churn = replace(habit, slides=())  # The next conversation starts with room to grow.


def _respond(
    turn: Turn,
    memory: Memory,
    layout: Layout,
    prefixes: Prefixes,
    marks: Landmarks,
    markers: Markers,
    added: Markers,
    expected: Forecast,
) -> AssembleResponse:
    conversation, prompt, edits = memory.conversation, layout.prompt, layout.edits
    sent, is_marked = _marked(turn, layout, marks, added)
    if layout.notes:
        sent = sent.with_(
            messages=with_notes(sent.messages, layout.notes, keep_strings=turn.rules.keeps_strings)
        )
    session_pin = f"wl-{id_of(turn.tenant_pin, conversation.session):016x}"
    fields, pin = pins.pinned(
        sent.fields,
        turn.headers,
        turn.request.route,
        turn.rules.mode,
        tenant_pin=turn.tenant_pin,
        session_pin=session_pin,
    )
    edits += [pb.EDIT_ADDED_MARKERS] * is_marked + [pb.EDIT_PINNED] * (fields is not sent.fields)
    if turn.rules.mode == pb.MODE_OR_BLOCKS and pb.TTL_1H in added.values():
        fields = pins.with_provider_preferred(fields, conversation.served_by)

    last_lasting = prompt.blocks[marks.lasting - 1].message + 1 if marks.lasting > marks.head else 0
    return AssembleResponse(
        body=sent.with_(fields=fields).body if edits else turn.prompt.body,
        headers=_beta_header(turn, memory),
        blocks=block_map(layout, prefixes, marks, markers),
        edits=edits,
        session=conversation.session,
        pin=pin,
        opening_hash=_opening_hash(prompt),
        added_ttl=max(added.values()) if is_marked and added else pb.TTL_NONE,
        lasting_blocks=marks.lasting,
        lasting_messages=last_lasting and len(turn.prompt.messages) - (len(prompt.messages) - last_lasting),
        history_shifts=sum(conversation.churn.slides) > 1,
        writes=[entry.prefix for entry in expected.written if entry.tokens >= _FAN_OUT_TOKENS and markers],
        reads=expected.hit.prefix if expected.hit else 0,
        expected=_with_plain_tokens(expected.usage, layout, prefixes),
        needs_signature=conversation.has_notes,
    )


def _marked(turn: Turn, layout: Layout, marks: Landmarks, added: Markers) -> tuple[Prompt, bool]:
    prompt, field = layout.prompt, turn.rules.marker_field
    if field == "prompt_cache_breakpoint" and not prompt.marks_itself and turn.tariff.offers:
        if len(prompt.blocks) in added and not layout.notes:
            return prompt, False  # OpenAI's own implicit breakpoint is already in the right place.
        options = {"mode": "explicit"} | (prompt.fields.get("prompt_cache_options") or {})
        return with_markers(prompt, added, field).with_(
            fields=prompt.fields | {"prompt_cache_options": options}
        ), True
    if layout.notes and (automatic := marker_of(prompt.fields)):
        # Left at the top level, the client's marker would land on our notes.
        added = {markable_by(prompt, max(marks.survival), turn.rules): automatic} | added
        prompt = prompt.with_(fields=without_marker(prompt.fields))
    if not added:
        return prompt, False
    prompt = with_markers(prompt, added, field or "cache_control")
    if field == "cache_control":
        prompt = prompt.with_(system=in_block_form(prompt.system), messages=in_block_form(prompt.messages))
    return prompt, True


def _beta_header(turn: Turn, memory: Memory) -> dict[str, str]:
    """The set of betas is part of the cache key, so one that a conversation has needed stays."""
    conversation = memory.conversation
    ours = [SCOPED_BETA] * (turn.rules.scoped_notes and conversation.has_notes)
    ours += [DROP_BLOCK_BETA] * conversation.drops_thinking
    return {"anthropic-beta": with_betas(turn.headers.get("anthropic-beta", ""), ours)} if ours else {}


def _opening_hash(prompt: Prompt) -> str:
    openings = (
        block
        for blocks in (prompt.system_blocks, prompt.history[:64])
        for block in blocks
        if not block.message
    )
    return fingerprint(openings).hex()[:16]


def _with_plain_tokens(usage: pb.Usage, layout: Layout, prefixes: Prefixes) -> pb.Usage:
    total = prefixes.tokens(len(prefixes.ids)) + sum(note.tokens for note in layout.notes)
    usage.plain_tokens = total - usage.read_tokens - usage.write_5m_tokens - usage.write_1h_tokens
    return usage


def _receipt(
    turn: Turn,
    past: Past,
    memory: Memory,
    layout: Layout,
    marks: Landmarks,
    is_marked: bool,
    expected: Forecast,
    response: AssembleResponse,
) -> Receipt:
    conversation, earlier, route = memory.conversation, past.earlier, turn.request.route
    opening_changed = earlier is not None and earlier.opening != response.opening_hash
    cause, detail = cause_of_miss(turn, past, conversation, opening_changed=opening_changed)
    can_mark = bool(turn.rules.marker_field)
    return Receipt(
        conversation=conversation.key,
        session=conversation.session,
        at=turn.now,
        route=route.SerializeToString(),
        model=turn.prompt.model,
        shared_end=marks.shared,
        estimate=layout.prompt.tokens + sum(note.tokens for note in layout.notes),
        bought_hour=expected.usage.write_1h_tokens > 0,
        notes=layout.notes if conversation.has_notes else None,
        expectation=Expectation(
            cause,
            detail,
            reusable_tokens=_reusable_tokens(earlier, cause),
            reads=expected.hit is not None,
            is_marked=can_mark and bool(expected.entries),
            was_withheld=can_mark and not is_marked,
            min_tokens=turn.rules.profile.min_tokens,
        ),
    )


def _reusable_tokens(earlier: Conversation | None, cause: pb.Verdict.ValueType) -> int:
    """What a sliding window loses counts as a miss, even once the planner has stopped writing it."""
    if earlier is None:
        return 0
    return earlier.tokens if cause == pb.VERDICT_WINDOW_SLIDING else earlier.lasting_tokens
