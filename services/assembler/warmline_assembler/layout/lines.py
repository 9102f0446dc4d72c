"""System text as lines and sections, in any language."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import msgspec
from xxhash import xxh3_64_intdigest

from warmline.jsonio import Json
from warmline.prompt.blocks import parts_of
from warmline_assembler.conversations.records import id_of

# Anthropic strips this block only while it is first and alone.
_ATTRIBUTION = "x-anthropic-billing-header:"
_WORDLESS = re.compile(r"\W*")
_LABEL = re.compile(r"[^\d:：]{0,60}[^\W\d][^\d:：]{0,4}?(?=[\d:：])")
_OPENING_TAG = re.compile(r"\s*<([^\W\d][\w.:-]*)[^<>]*>")
_CLOSING_TAG = re.compile(r"</([\w.:-]+)>\s*$")
_HEADING = re.compile(
    r"\s*(#{1,6} .{1,80}|\*\*.{1,60}\*\*:?|[\[【].{1,60}[\]】]|[=-]{2,}.*\w.*[=-]{2,}|.{1,80}[:：])\s*"
)


class Line(msgspec.Struct, frozen=True, gc=False):
    id: int  # 0 for a blank line or a mere separator.
    text: str
    part: tuple[int, int]  # The system message, and the part of it, that the line is in.


class Section(msgspec.Struct, frozen=True, gc=False):
    """A tagged element, or a heading with the paragraph under it."""

    id: int
    span: range
    body: range


def lines_of(system: Sequence[Json]) -> list[Line]:
    return [
        Line(0 if _WORDLESS.fullmatch(text) else xxh3_64_intdigest(text.encode()), text, (index, position))
        for index, message in enumerate(system)
        for position, part in enumerate(parts_of(message))
        if isinstance(part.get("text"), str) and not part["text"].startswith(_ATTRIBUTION)
        for text in part["text"].split("\n")
    ]


def label_of(line: Line) -> int:
    """The words ahead of a colon or a number, by which a line is known when its value changes."""
    found = _LABEL.match(line.text)
    return id_of("label", found[0]) if found else 0


def sections_of(lines: Sequence[Line]) -> Iterator[Section]:
    """Inner sections come before those around them."""
    open_tags: dict[str, tuple[int, str]] = {}
    heading = None
    for index, line in enumerate(lines):
        text = line.text
        opening, closing = (
            ("<" in text and _OPENING_TAG.match(text)),
            ("</" in text and _CLOSING_TAG.search(text)),
        )
        is_heading = len(text) < 100 and line.id and _HEADING.fullmatch(text)
        if heading is not None:
            is_past = (not line.id and index > heading + 1) or line.part != lines[heading].part
            if is_past or is_heading or bool(opening) != bool(closing):
                yield Section(
                    id_of("section", lines[heading].text), range(heading, index), range(heading + 1, index)
                )
                heading = None
        if opening:
            open_tags[opening[1]] = (index, opening[0])
        if closing and closing[1] in open_tags:
            start, tag = open_tags.pop(closing[1])
            if start < index:
                yield Section(id_of("section", tag), range(start, index + 1), range(start + 1, index))
        elif is_heading and not opening:
            heading = index
    if heading is not None:
        yield Section(
            id_of("section", lines[heading].text), range(heading, len(lines)), range(heading + 1, len(lines))
        )


def split(lines: Sequence[Line], moved: Collection[int]) -> tuple[dict[tuple[int, int], str], str]:
    """The text that stays, by part, and the text that moves.

    Blank lines and separators come and go with the lines between them, so what stays must not depend on them.
    """
    leaving = set(moved)
    for is_worded, run in groupby(
        range(len(lines)), lambda index: bool(lines[index].id) and index not in moved
    ):
        gap = [] if is_worded else list(run)
        if any(index in moved for index in gap):
            spacers = [list(each) for is_moved, each in groupby(gap, moved.__contains__) if not is_moved]
            longest = max(spacers, key=len) if spacers else []
            leaving.update(set(gap).difference(longest))
    staying: dict[tuple[int, int], list[str]] = {line.part: [] for line in lines}
    for index, line in enumerate(lines):
        kept = staying[line.part]
        if index not in leaving and (line.text.strip() or (kept and kept[-1].strip())):
            kept.append(line.text)
    text = "\n".join(lines[index].text for index in sorted(leaving)).strip()
    return {part: "\n".join(kept).rstrip() for part, kept in staying.items()}, text
