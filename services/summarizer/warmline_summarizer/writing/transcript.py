"""A history as plain text, handed out in chunks that a model's window can hold."""

from bisect import bisect_right
from itertools import accumulate

from warmline.dialects import Prompt


class Transcript:
    def __init__(self, prompt: Prompt, messages: list[int]) -> None:
        texts = [_transcribed(prompt, number).encode() for number in messages]
        self._indexes, self._ends = messages, list(accumulate(map(len, texts)))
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


def _transcribed(prompt: Prompt, number: int) -> str:
    """Later lines are indented, so that none can pass for the start of another speaker's turn."""
    speaker, words = prompt.transcribed(number)
    return "\n  ".join(f"{speaker}: {words}".splitlines()) + "\n\n"
