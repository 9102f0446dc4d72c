"""Counts the gaps between requests, and predicts the next from the conversation, its prompt and its tenant."""

from warmline_assembler import rhythm
from warmline_assembler.costs import Outlook
from warmline_assembler.memory import Memory, Past
from warmline_assembler.recognition import Kinship
from warmline_assembler.records import Conversation, Habits
from warmline_assembler.rhythm import Gaps, mixed

# How many observations the level above counts for.
_BELIEF_WEIGHT = 12
_CONVERSATION_WEIGHT = 20
_TOOL_CALLS_IN_A_ROUND = 0.8
_REMEMBERED_PREFIXES = 16


def count_return(memory: Memory, past: Past, now: float, *, brings_tool_result: bool) -> None:
    conversation, habits, tenant = memory.conversation, memory.habits, memory.tenant
    if (earlier := past.match.earlier) is None:
        return
    gap, was_opening = now - earlier.seen_at, earlier.turns == 1
    if past.match.kinship == Kinship.SIBLING:
        if was_opening and 2 * past.match.kept >= earlier.first_length:
            habits.after_opening = habits.after_opening.ended(gap, now)
        return
    close = rhythm.Rhythm.withdrawn if brings_tool_result else rhythm.Rhythm.ended
    if was_opening:
        habits.after_opening = close(habits.after_opening, gap, now)
    else:
        habits.after_reply = close(habits.after_reply, gap, now)
        tenant.after_reply = close(tenant.after_reply, gap, now)
    if brings_tool_result:
        for record in (conversation, habits):
            record.after_tool_call = record.after_tool_call.observed(gap)
    else:
        conversation.after_reply = conversation.after_reply.observed(gap)


def count_wait(memory: Memory, now: float) -> None:
    if memory.conversation.turns == 1:
        memory.habits.after_opening = memory.habits.after_opening.began(now)
    else:
        memory.habits.after_reply = memory.habits.after_reply.began(now)
        memory.tenant.after_reply = memory.tenant.after_reply.began(now)


def count_shared_use(memory: Memory, prefix: int, now: float, *, is_needed: bool) -> None:
    """`is_needed`: nothing longer than the shared prefix is warm."""
    habits, tenant = memory.habits, memory.tenant
    if habits.unrepeated_since:
        tenant.shared, habits.unrepeated_since = tenant.shared.ended(now - habits.unrepeated_since, now), 0.0
    elif not habits.needed_at:
        tenant.shared, habits.unrepeated_since = tenant.shared.began(now), now
    if is_needed:
        needed_at = dict(habits.needed_at)
        if prefix in needed_at:
            habits.shared = habits.shared.ended(now - needed_at.pop(prefix), now)
        habits.shared = habits.shared.began(now)
        habits.needed_at = (*needed_at.items(), (prefix, now))[-_REMEMBERED_PREFIXES:]


def conversation_outlook(
    memory: Memory, now: float, *, in_tool_round: bool, calls_tool: bool | None = None
) -> Outlook:
    """`calls_tool` is what the reply did, once that is known."""
    conversation, habits = memory.conversation, memory.habits
    after_reply = memory.tenant.after_reply.gaps(rhythm.AFTER_REPLY, _BELIEF_WEIGHT, now)
    after_reply = habits.after_reply.gaps(after_reply, _BELIEF_WEIGHT, now)
    after_reply = conversation.after_reply.gaps(after_reply, _CONVERSATION_WEIGHT, now)
    after_tool_call = habits.after_tool_call.gaps(rhythm.AFTER_TOOL_CALL, _BELIEF_WEIGHT, now)
    after_tool_call = conversation.after_tool_call.gaps(after_tool_call, _CONVERSATION_WEIGHT, now)

    next_reply = after_reply
    if conversation.turns == 1:
        belief = rhythm.AFTER_OPENING if conversation.last_reply < 0 else rhythm.AFTER_REPLY
        next_reply = habits.after_opening.gaps(_tempered(belief, memory, now), _BELIEF_WEIGHT, now)
    tool_share = _tool_share(
        conversation, _tool_share(habits, _TOOL_CALLS_IN_A_ROUND if in_tool_round else 0)
    )
    next_gap = mixed(next_reply, after_tool_call, tool_share if calls_tool is None else calls_tool)
    return Outlook(next_gap, mixed(after_reply, after_tool_call, tool_share))


def shared_outlook(memory: Memory, now: float) -> Outlook:
    later = memory.habits.shared.gaps(rhythm.SHARED_PREFIX, _BELIEF_WEIGHT, now)
    return Outlook(_tempered(later, memory, now), later)


def _tempered(belief: Gaps, memory: Memory, now: float) -> Gaps:
    """A prompt's first request is judged by how often this tenant's new prompts have come again."""
    if not memory.habits.unrepeated_since:
        return belief
    return list(map(min, belief, memory.tenant.shared.gaps(belief, _BELIEF_WEIGHT, now)))


def _tool_share(record: Conversation | Habits, belief: float) -> float:
    calls, replies = record.after_tool_call.waits, record.after_reply.waits
    if isinstance(record, Habits):
        replies += sum(record.after_opening.returns)
    return (calls + belief * _BELIEF_WEIGHT) / (calls + replies + _BELIEF_WEIGHT)
