"""Describes a layout as BP1 to BP4 and volatile text."""

from warmline.prompt.blocks import tokens_of
from warmline.v1 import common_pb2 as pb
from warmline_assembler.markers.draft import Draft
from warmline_assembler.markers.slots import Markers


def block_map(draft: Draft, markers: Markers) -> list[pb.Block]:
    layout, prefixes, marks = draft.layout, draft.prefixes, draft.marks
    head, end = prefixes.tokens(marks.head), len(prefixes.ids)
    # From their text, since they may share one string with BP1.
    daily, summary = tokens_of(layout.daily), tokens_of(layout.summary.text)
    spans = (
        (pb.BLOCK_KIND_BP1, max(0, head - daily - summary), 0, marks.bp1),
        (pb.BLOCK_KIND_BP2, daily, marks.bp1, marks.shared),
        (pb.BLOCK_KIND_BP3, summary, marks.shared, marks.head),
        (pb.BLOCK_KIND_BP4, prefixes.all_tokens - head, marks.head, end),
        (pb.BLOCK_KIND_VOLATILE, layout.note_tokens, end, end),
    )
    return [
        pb.Block(kind=kind, tokens=tokens, marker=_last_marker(markers, start, stop))
        for kind, tokens, start, stop in spans
        if tokens
    ]


def _last_marker(markers: Markers, start: int, stop: int) -> pb.Ttl.ValueType:
    within = [position for position in markers if start < position <= stop]
    return markers[max(within)] if within else pb.TTL_NONE
