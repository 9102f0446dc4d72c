"""The provider's rules for markers, and writing them into a body.

A position counts the blocks of a prefix, so a marker at position n sits on block n - 1.
"""

from collections.abc import Iterable, Mapping, Sequence

from warmline.jsonio import Json
from warmline.prompt.blocks import THINKING_KINDS, Block, Prompt, marker_of, parts_of
from warmline.v1.common_pb2 import TTL_1H, TTL_5M, Ttl
from warmline_assembler.markers.rules import MarkerField, Rules

MOST_MARKERS = 4

Markers = dict[int, Ttl.ValueType]

_UNMARKABLE_KINDS = ("fields", "refusal", "tool_addition", "tool_removal", *THINKING_KINDS)


def own_markers(prompt: Prompt) -> tuple[Markers, int]:
    """The client's markers, and how many of the four slots they take."""
    if not prompt.marks_itself:
        return {}, 0
    markers = {index + 1: block.marker for index, block in enumerate(prompt.blocks) if block.marker}
    slots = len(markers)
    if automatic := marker_of(prompt.fields):
        markers.setdefault(len(prompt.blocks), automatic)
        slots += 1
    return markers, slots


def markable_by(prompt: Prompt, position: int, rules: Rules) -> int:
    """The nearest position, at or before this one, that can take a marker; 0 if there is none."""
    while position and not _is_markable(prompt, position - 1, rules):
        position -= 1
    return position


def admitted(
    wishes: Iterable[tuple[int, Ttl.ValueType]], own: Markers, slots: int, longest: Ttl.ValueType
) -> Markers:
    """Grant wishes in order while slots last. Ours yield to the client's, so that no 1h follows a 5m."""
    last_long = max((position for position, ttl in own.items() if ttl == TTL_1H), default=0)
    first_short = min((position for position, ttl in own.items() if ttl == TTL_5M), default=None)
    granted: Markers = {}
    for position, ttl in wishes:
        if position < last_long:
            ttl = TTL_1H
        elif first_short is not None and position > first_short:
            ttl = TTL_5M
        if position and position not in own and ttl <= longest and slots + len(granted) < MOST_MARKERS:
            granted.setdefault(position, ttl)
    return granted


def with_markers(prompt: Prompt, markers: Mapping[int, Ttl.ValueType], field: MarkerField) -> Prompt:
    tools, system, messages = list(prompt.tools), list(prompt.system), list(prompt.messages)
    for position, ttl in markers.items():
        block, marker = prompt.blocks[position - 1], {field: _marker(field, ttl)}
        if position <= len(tools):
            tools[block.message] = tools[block.message] | marker
            continue
        section = system if position <= len(tools) + len(prompt.system_blocks) else messages
        parts = list(parts_of(section[block.message]))
        parts[block.part] = parts[block.part] | marker
        section[block.message] = section[block.message] | {"content": parts}
    return prompt.with_(tools=tools, system=system, messages=messages)


def in_block_form(messages: Sequence[Json]) -> list[Json]:
    """A string and its one block mean the same, but only one form is sure to hash alike every turn."""
    return [
        {**message, "content": [{"type": "text", "text": content}]}
        if type(content := message.get("content")) is str and content
        else message
        for message in messages
    ]


def _marker(field: MarkerField, ttl: Ttl.ValueType) -> Json:
    if field == "prompt_cache_breakpoint":
        return {"mode": "explicit"}
    return {"type": "ephemeral", "ttl": "1h"} if ttl == TTL_1H else {"type": "ephemeral"}


def _is_markable(prompt: Prompt, index: int, rules: Rules) -> bool:
    block: Block = prompt.blocks[index]
    if not block.tokens or block.kind in _UNMARKABLE_KINDS:
        return False
    if rules.marker_field == "prompt_cache_breakpoint":
        return block.role not in ("assistant", "tools")
    if block.role == "tools":
        return not prompt.tools[block.message].get("defer_loading")
    in_history = index >= len(prompt.tools) + len(prompt.system_blocks)
    return not (in_history and "clear_at" in prompt.messages[block.message])
