"""A history as plain text, handed out in chunks that a model's window can hold."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from warmline.dialects.shapes import as_objects, as_text
from warmline.jsonio import Json, dumps
from warmline.prompt.blocks import THINKING_KINDS, parts_of


class Transcript:
    def __init__(self, messages: dict[int, Json]) -> None:
        texts = [_transcribed(message).encode() for message in messages.values()]
        self._indexes, self._ends = list(messages), list(accumulate(map(len, texts)))
        self._text, self._done = b"".join(texts), 0

    @property
    def next_message(self) -> int | None:
        """The index of the first message that is not wholly done."""
        place = bisect_right(self._ends, self._done)
        return self._indexes[place] if place < len(self._indexes) else None

    def chunk(self, most_bytes: int) -> bytes:
        """It ends with a message if one ends near, and never inside a character."""
        end = self._done + most_bytes
        fitting = bisect_right(self._ends, end)
        if fitting and self._ends[fitting - 1] > end - most_bytes // 2:
            end = self._ends[fitting - 1]
        return self._text[self._done : end].decode(errors="ignore").encode()

    def mark_done(self, chunk: bytes) -> None:
        self._done += len(chunk)


def _transcribed(message: Json) -> str:
    speaker = as_text(message.get("name")) or as_text(message.get("role"))
    calls = [
        f"[called {dumps(call.get('function')).decode()}]" for call in as_objects(message.get("tool_calls"))
    ]
    return f"{speaker}: " + "\n".join([*_texts(parts_of(message)), *calls]) + "\n\n"


def _texts(parts: list[Json]) -> Iterator[str]:
    for part in parts:
        match part:
            case {"text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
                yield text
            case {"type": "tool_use"}:
                yield f"[called {part.get('name')} with {dumps(part.get('input')).decode()}]"
            case {"type": "tool_result"}:
                yield "[the tool returned] " + "\n".join(_texts(parts_of(part)))
            case {"type": kind} if kind not in THINKING_KINDS:
                yield f"[{kind}]"
