"""Edits to what stands ahead of the history: BP1's tools and system text, BP2 and BP3."""

from collections.abc import Mapping, Sequence
from itertools import count

from warmline.jsonio import Json, dumps
from warmline.prompt.blocks import MARKER_FIELDS, Prompt, parts_of, text_part, without_marker

# Anthropic strips this block only while it is first and alone.
_ATTRIBUTION = "x-anthropic-billing-header:"


def with_sorted_tools(prompt: Prompt) -> Prompt:
    order = sorted(range(len(prompt.tools)), key=lambda index: _name_of(prompt.tools[index]))
    if order == sorted(order):
        return prompt
    ordered = prompt.with_tools_in(order)
    if not prompt.marks_itself:
        return ordered
    # A client's marker means "up to here", so it stays at its position.
    pairs = zip(ordered.tools, prompt.tools, strict=True)
    return ordered.with_(tools=[without_marker(tool) | _marker_on(former) for tool, former in pairs])


def texts_of(system: Sequence[Json]) -> list[str]:
    """The text of each part, or "" where it must not be touched."""
    texts = (part.get("text") for message in system for part in parts_of(message))
    return [text if isinstance(text, str) and not text.startswith(_ATTRIBUTION) else "" for text in texts]


def with_texts(system: Sequence[Json], texts: Mapping[int, str]) -> list[Json]:
    """Replace the text of some parts. An emptied part goes, and its marker falls to the one before."""
    edited, indexes = [], count()
    for message in system:
        parts: list[Json] = []
        for part in parts_of(message):
            text = texts.get(next(indexes))
            if text != "":
                parts.append(part if text is None else part | {"text": text})
            elif parts:
                parts[-1] = _marker_on(part) | parts[-1]
        if parts:
            edited.append(
                message | {"content": parts[0]["text"] if isinstance(message["content"], str) else parts}
            )
    return edited


def with_blocks(system: Sequence[Json], texts: Sequence[str], *, keep_strings: bool) -> list[Json]:
    """Add to the last system message, since some chat templates take only one."""
    *earlier, last = system or [{"role": "system", "content": ""}]
    if keep_strings and isinstance(last.get("content"), str):
        return [*earlier, last | {"content": "\n\n".join(filter(None, [last["content"], *texts]))}]
    return [*earlier, last | {"content": [*parts_of(last), *map(text_part, texts)]}]


def _name_of(tool: Json) -> str:
    match tool:
        case {"name": str(name)} | {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return dumps(tool).decode()


def _marker_on(part: Json) -> Json:
    return {name: part[name] for name in MARKER_FIELDS if name in part}
