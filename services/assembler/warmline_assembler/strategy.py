"""Turns what is known of a client into the markers of one request."""

import math
from dataclasses import dataclass, replace

from warmline.notes import note_position
from warmline.prompt import Prompt
from warmline.v1.common_pb2 import MODE_OR_BLOCKS, TTL_1H, TTL_5M, Ttl
from warmline_assembler import churn, timing
from warmline_assembler.costs import Gains, Tariff, write_gains
from warmline_assembler.entries import Prefixes
from warmline_assembler.layout import Layout
from warmline_assembler.markers import Markers, admitted, markable_by, own_markers
from warmline_assembler.memory import Memory, Past
from warmline_assembler.pins import can_prefer_provider
from warmline_assembler.placement import Stretch, Wish, wishes
from warmline_assembler.recognition import Kinship
from warmline_assembler.turn import Turn

_LIKELY = 0.5
_WORTH_OF_CHOICE = 0.3
_CLIENT_SLACK_MESSAGES = 6  # A client that marks this near the end is doing well enough.


@dataclass(frozen=True, slots=True)
class Landmarks:
    """Positions in a laid-out prompt."""

    bp1: int
    shared: int  # BP1 and BP2, which other conversations have too.
    head: int  # Those and BP3.
    survival: dict[int, float]  # The chance that the next request matches up to each of these.
    lasting: int  # The last that it probably will.


def landmarks(turn: Turn, layout: Layout, memory: Memory, prefixes: Prefixes) -> Landmarks:
    prompt, head, habit = layout.prompt, prefixes.head, memory.conversation.churn
    shared = head - (bool(layout.summary.text) and not turn.rules.keeps_strings)
    bp1 = shared - (bool(layout.daily) and not turn.rules.keeps_strings)
    end = len(prompt.history)
    if layout.notes or (prompt.messages and prompt.messages[-1].get("role") == "assistant"):
        # Notes go here, and a prefill comes back as part of a longer reply.
        last = note_position(prompt.messages)
        while end and last is not None and prompt.history[end - 1].message > last:
            end -= 1

    holds = churn.head_survival(habit)
    survival = {min(head, habit.head_kept): 1.0} if holds < 1 else {}
    survival.setdefault(shared, holds)
    for position, chance in churn.history_survival(habit, len(prompt.history)).items():
        survival.setdefault(head + min(position, end), holds * chance)
    lasting = max((position for position, chance in survival.items() if chance >= _LIKELY), default=0)
    return Landmarks(bp1, shared, head, survival, lasting)


def added_markers(
    turn: Turn,
    past: Past,
    memory: Memory,
    prompt: Prompt,
    prefixes: Prefixes,
    marks: Landmarks,
) -> Markers:
    own, slots = own_markers(prompt)
    if not turn.rules.marker_field or not turn.tariff.offers or _manages_well(prompt, own, marks):
        return {}
    tariff = _without_unpinned_hour(turn, memory)
    longest = max(tariff.offers)
    if turn.classic:
        wanted = _classic_wishes(prompt, marks, min(longest, turn.fixed_ttl or TTL_5M))
    else:
        stretches = _stretches(turn, past, memory, prompt, prefixes, marks, tariff)
        spares = _spares(prompt, marks, turn.rules.profile.min_tokens, first_new=prefixes.warm_end)
        wanted = wishes(
            stretches, spares, prefixes, tariff, shared_end=marks.shared, lookback=turn.rules.lookback
        )
    placed = ((markable_by(prompt, position, turn.rules), min(ttl, longest)) for position, ttl in wanted)
    large_enough = (wish for wish in placed if prefixes.tokens(wish[0]) >= turn.rules.profile.min_tokens)
    return admitted(large_enough, own, slots, longest)


def _manages_well(prompt: Prompt, own: Markers, marks: Landmarks) -> bool:
    """The client marks what will last, or nearly all of it."""
    reached = max((position for position in own if position <= marks.lasting), default=0)
    if reached <= marks.head:
        return 0 < reached == marks.lasting
    return (
        prompt.blocks[marks.lasting - 1].message - prompt.blocks[reached - 1].message
        <= _CLIENT_SLACK_MESSAGES
    )


def _without_unpinned_hour(turn: Turn, memory: Memory) -> Tariff:
    if turn.rules.mode != MODE_OR_BLOCKS or can_prefer_provider(
        turn.prompt.fields, memory.conversation.served_by
    ):
        return turn.tariff
    return replace(
        turn.tariff, offers={ttl: offer for ttl, offer in turn.tariff.offers.items() if ttl != TTL_1H}
    )


def _classic_wishes(prompt: Prompt, marks: Landmarks, ttl: Ttl.ValueType) -> list[Wish]:
    user_ends = {
        block.message: index + 1
        for index, block in enumerate(prompt.history)
        if block.role in ("user", "tool")
    }
    rolling = [marks.head + end for end in list(user_ends.values())[-2:-1]]
    return [(position, ttl) for position in (*rolling, marks.bp1, marks.shared, marks.head)]


def _stretches(
    turn: Turn,
    past: Past,
    memory: Memory,
    prompt: Prompt,
    prefixes: Prefixes,
    marks: Landmarks,
    tariff: Tariff,
) -> list[Stretch]:
    shared_end, survival = marks.shared, dict(marks.survival)
    if past.match.kinship == Kinship.SIBLING and marks.head + past.match.kept < marks.lasting:
        shared_end = marks.head + past.match.kept
        survival.setdefault(shared_end, survival[marks.shared])

    stretches: dict[int, Stretch] = {}
    for position, chance in sorted(survival.items(), reverse=True):
        end = markable_by(prompt, position, turn.rules)
        if prefixes.tokens(end) < turn.rules.profile.min_tokens or end <= prefixes.warm_end:
            break
        if turn.fixed_ttl:
            gains = {ttl: chance - _LIKELY if ttl <= turn.fixed_ttl else -math.inf for ttl in tariff.offers}
        elif position <= shared_end:
            gains = write_gains(tariff, replace(timing.use_outlook(memory, turn.now), survival=chance))
            _favour_the_hour(gains, if_above=0)
        else:
            gains = write_gains(
                tariff, replace(timing.conversation_outlook(memory, turn.now), survival=chance)
            )
            if prefixes.warm_end <= marks.head or not turn.in_tool_round:
                _favour_the_hour(gains, if_above=_WORTH_OF_CHOICE)
        stretches[end] = Stretch(end, gains)
    return list(reversed(stretches.values()))


def _favour_the_hour(gains: Gains, *, if_above: float) -> None:
    """An hour's entry can carry five-minute ones but not the reverse, so it wins a close call."""
    if gains.get(TTL_1H, 0) > if_above:
        gains[TTL_1H] += _WORTH_OF_CHOICE


def _spares(prompt: Prompt, marks: Landmarks, large: int, first_new: int) -> list[int]:
    """Where another request may part from this one: after the persona, a document, or the last reply."""
    fresh = range(max(first_new, marks.head), marks.lasting - 1)
    documents = [index + 1 for index in fresh[-20:] if prompt.blocks[index].tokens >= large]
    replies = [index + 1 for index in fresh[-20:] if prompt.blocks[index].role == "assistant"]
    return [
        marks.shared,
        *documents[-1:],
        marks.bp1,
        *(replies[-1:] if first_new <= marks.head else ()),
        marks.head,
    ]
