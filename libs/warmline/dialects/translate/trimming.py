"""What Chat promises of a reply's text and Messages cannot be asked for: blank stops, and bare JSON."""

import re

from warmline.dialects.shapes import as_object, as_text
from warmline.jsonio import Json

_OPENING_FENCE = re.compile(r"\s*`{3,}\w*\s*(?=[{\[])")
_MAY_OPEN_FENCE = re.compile(r"\s*(`+\w*\s*)?")
_CLOSING_FENCE = "\n```"  # JSON holds no raw line break in a string, so this is never part of it.
_FENCE_CHARACTERS = "` \t\r\n"
_LONGEST_FENCE = 64


class Trimmer:
    """Takes one reply's text in pieces, and holds back only what may turn out to be a stop or a fence."""

    def __init__(self, asked: Json) -> None:
        stop = asked.get("stop")
        stops = map(as_text, stop if isinstance(stop, list) else [stop])
        self._stops = [each for each in stops if each.isspace()]
        self._may_open = as_text(as_object(asked.get("response_format")).get("type")).startswith("json_")
        self.is_needed = bool(self._stops) or self._may_open
        self.has_stopped = self._is_fenced = self._is_closed = False
        self._held = ""

    def feed(self, text: str) -> str:
        if not self.is_needed:
            return text
        if self._is_closed:
            return ""
        text = self._held + text
        if self._may_open:
            if len(text) < _LONGEST_FENCE and _MAY_OPEN_FENCE.fullmatch(text):
                self._held = text
                return ""
            self._may_open = False
            if fence := _OPENING_FENCE.match(text):
                self._is_fenced, text = True, text[fence.end() :]
        ends = self._stops + [_CLOSING_FENCE] * self._is_fenced
        if found := [(text.find(end), end) for end in ends if end in text]:
            at, end = min(found)
            self.has_stopped, self._is_closed, self._held = end in self._stops, True, ""
            return text[:at].rstrip(_FENCE_CHARACTERS) if self._is_fenced else text[:at]
        doubtful = "".join(ends) + _FENCE_CHARACTERS * self._is_fenced
        longest = max([_LONGEST_FENCE, *map(len, ends)])
        sure = max(len(text.rstrip(doubtful)), len(text) - longest)
        self._held = text[sure:]
        return text[:sure]

    def rest(self) -> str:
        """What was held back, once the text has ended."""
        held, self._held = self._held, ""
        return "" if self._is_fenced else held
