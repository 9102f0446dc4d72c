"""Server-sent events: writing them, and finding them in chunks that may end anywhere."""

import re
from abc import ABC, abstractmethod

from warmline import jsonio
from warmline.dialects.outcome import Outcome
from warmline.jsonio import Json

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 32 * 2**20

_EVENT_END = re.compile(rb"\n\r?\n")
_BOM = b"\xef\xbb\xbf"


def data_event(document: Json) -> bytes:
    return b"data: %b\n\n" % jsonio.dumps(document)


def named_event(document: Json) -> bytes:
    return b"event: %b\n%b" % (document["type"].encode(), data_event(document))


def event_data(event: bytes) -> bytes:
    lines = event.removeprefix(_BOM).split(b"\n")
    return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")]).strip()


def is_keep_alive(event: bytes) -> bool:
    return not event_data(event) or event.lstrip().startswith(b"event: ping")


def take_events(buffer: bytearray, chunk: bytes) -> list[bytes]:
    """Add a chunk, then remove and return the whole events, byte for byte. No byte is searched twice over.

    An event over the limit comes out in pieces, none of which is valid JSON.
    """
    unsearched = max(len(buffer) - 2, 0)
    buffer += chunk
    ends = [match.end() for match in _EVENT_END.finditer(buffer, unsearched)]
    if not ends and len(buffer) > MAX_EVENT_BYTES:
        ends = [len(buffer)]
    if not ends:
        return []
    data = bytes(buffer)
    del buffer[: ends[-1]]
    return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def all_events(data: bytes) -> list[bytes]:
    rest = bytearray()
    return [*take_events(rest, data), bytes(rest)]


class StreamReader(ABC):
    """Turns an upstream's chunks into the client's, and keeps `outcome` up to date."""

    def __init__(self) -> None:
        self.outcome = Outcome()
        self._unfinished = bytearray()

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """What to send now; it may be empty."""

    @abstractmethod
    def finish(self) -> bytes:
        """What to send once the upstream has closed the stream."""

    def broken(self, error_event: bytes) -> bytes:
        """What ends a stream that broke, perhaps inside an event."""
        return b"\n\n" + error_event

    def _take_rest(self) -> bytes:
        rest, self._unfinished = bytes(self._unfinished), bytearray()
        return rest
