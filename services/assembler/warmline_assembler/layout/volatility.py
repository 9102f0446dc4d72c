"""Learns which system lines keep changing, by comparing one conversation's successive requests.

A changed line is known by its places: its label, its section, its own text, and the lines around it. One
change only makes those places suspect, and the line stays: it may be a real edit. A second change soon after
makes the most specific of them volatile, and whatever is found there is moved from then on.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from warmline_assembler.conversations.records import SystemMemory, id_of, unpack
from warmline_assembler.layout.lines import Line, Section, label_of, sections_of

_SOON_TURNS = 6
_SETTLED_TURNS = 4
_STALE_TURNS = 12
_MOST_PLACES = 256
MOST_LINES = 4000


@dataclass(frozen=True, slots=True)
class _Change:
    line: int | None  # Its index; `None` for a line that is gone.
    own_places: tuple[int, ...]  # Most specific first.
    neighbours: tuple[int, int]


def sift(
    lines: Sequence[Line], before: SystemMemory, turn: int, *, may_learn: bool, known: frozenset[int]
) -> tuple[set[int], SystemMemory]:
    """The indexes of the lines to move, and what to remember. `known` was learned in other conversations."""
    half = _size(lines, range(len(lines))) / 2
    sections = [section for section in sections_of(lines) if _size(lines, section.span) < half]
    changes = list(_changes(lines, sections, unpack(before.kept_lines))) if before.kept_lines else []
    places = set(before.volatile_places)
    suspects = {place: seen for place, seen in before.suspect_places if turn - seen <= _SOON_TURNS}
    if may_learn:
        _learn(changes, places, suspects, known, turn)

    # When a long-standing line goes, what stands in its gap is probably its new wording.
    is_settled = turn - before.kept_changed_on > _SETTLED_TURNS
    edited = {change.neighbours for change in changes if change.line is None and is_settled}
    moved = {
        change.line
        for change in changes
        if change.line is not None
        and not places.isdisjoint(
            change.own_places + (() if change.neighbours in edited else change.neighbours)
        )
    }
    for section in sections:
        if section.id in places or 2 * _size(lines, moved.intersection(section.body)) > _size(
            lines, section.body
        ):
            places.add(section.id)
            moved.update(section.span)
    if _size(lines, moved) > half:
        moved = set()

    kept = array(
        "Q", [line.id for index, line in enumerate(lines) if line.id and index not in moved]
    ).tobytes()
    moved_id = id_of([lines[index].id for index in sorted(moved)])
    return moved, SystemMemory(
        kept_lines=kept,
        volatile_places=frozenset(places) if len(places) <= _MOST_PLACES else before.volatile_places,
        suspect_places=tuple(suspects.items())[-_MOST_PLACES:],
        kept_changed_on=before.kept_changed_on if kept == before.kept_lines else turn,
        moved=moved_id,
        moved_changed_on=before.moved_changed_on if moved_id == before.moved else turn,
    )


def has_gone_still(memory: SystemMemory, turn: int) -> bool:
    """What was moved has stopped changing, so it was a run of real edits and belongs back in place."""
    return bool(memory.volatile_places) and turn - memory.moved_changed_on > _STALE_TURNS


def _learn(
    changes: list[_Change], places: set[int], suspects: dict[int, int], known: frozenset[int], turn: int
) -> None:
    repeated = known.union(suspects)
    explained = set()  # A line that went needs no reason of its own if its replacement has one.
    cleared: set[int] = set()  # Suspected for a change that now has a better explanation.
    for change in sorted(changes, key=lambda change: change.line is None):
        own = next((place for place in change.own_places if place in places or place in repeated), None)
        if own is not None:
            if own not in places:
                cleared.update(change.neighbours)
            places.add(own)
            explained.add(change.neighbours)
        elif change.line is None and change.neighbours in explained:
            continue
        elif any(place in places or place in repeated for place in change.neighbours):
            places.update(change.neighbours)
        else:
            suspects.update(dict.fromkeys(change.own_places + change.neighbours, turn))
    for place in cleared:
        suspects.pop(place, None)


def _changes(lines: Sequence[Line], sections: list[Section], before: Sequence[int]) -> Iterator[_Change]:
    now = [line.id for line in lines]
    common = set(before).intersection(now)
    added = {index for index, line_id in enumerate(now) if line_id and line_id not in common}
    section_at: dict[int, int] = {}
    for section in reversed(sections):
        if 5 * _size(lines, added.intersection(section.span)) >= _size(lines, section.body):
            section_at.update(dict.fromkeys(section.span, section.id))
    for index, neighbours in _strangers(now, common):
        own = (label_of(lines[index]), section_at.get(index), now[index])
        yield _Change(index, tuple(filter(None, own)), neighbours)
    for index, neighbours in _strangers(before, common):
        yield _Change(None, (before[index],), neighbours)


def _strangers(ids: Sequence[int], common: set[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each line that is not common to both requests, with the common lines on either side."""
    worded = [index for index, line_id in enumerate(ids) if line_id]
    runs = [list(run) for _, run in groupby(worded, lambda index: ids[index] in common)]
    for number, run in enumerate(runs):
        if ids[run[0]] not in common:
            above = ids[runs[number - 1][-1]] if number else 0
            below = ids[runs[number + 1][0]] if number + 1 < len(runs) else 0
            neighbours = (id_of("after", above), id_of("before", below))
            yield from ((index, neighbours) for index in run)


def _size(lines: Sequence[Line], indexes: Sequence[int] | set[int]) -> int:
    return sum([len(lines[index].text) for index in indexes])
