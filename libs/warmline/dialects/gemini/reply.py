"""Gemini replies: whole, as events, or as one JSON array. Every chunk has the shape of a whole reply."""

import re
from collections.abc import Iterable, Iterator

from warmline.dialects.base import Replies, Unfoldable
from warmline.dialects.gemini.array import ArrayReader
from warmline.dialects.gemini.fields import without
from warmline.dialects.gemini.paths import AS_EVENTS
from warmline.dialects.outcome import Outcome, note_end, note_shared, note_stop
from warmline.dialects.shapes import as_object, as_objects, as_text, parse
from warmline.dialects.sse import StreamReader, data_event, event_data, take_events
from warmline.jsonio import Json, dumps

# Google's older libraries ask for reasons as numbers.
_STOP_REASONS: dict[object, str] = {"STOP": "end", 1: "end", "MAX_TOKENS": "length", 2: "length"}
_REFUSALS = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII")
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    **dict.fromkeys((402, 429), "RESOURCE_EXHAUSTED"),
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_TOOL_PARTS = ("functionCall", "toolCall", "executableCode", "codeExecutionResult")
_TOOL_TRACES = ("groundingMetadata", "urlContextMetadata")
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d+(?:\.\d+)?)s"')
_OF_ONE_CHUNK = frozenset({"citationMetadata", "logprobsResult"})
_NO_USAGE = dict.fromkeys(("promptTokenCount", "candidatesTokenCount", "totalTokenCount"), 0)


class GeminiReplies(Replies):
    def outcome(self, reply: Json) -> Outcome:
        if _note(outcome := Outcome(), reply):
            note_end(outcome)
        return outcome

    def text(self, reply: Json) -> str:
        parts = (part for candidate in _candidates(reply)[:1] for part in _parts(candidate))
        return "".join(as_text(part.get("text")) for part in parts if not part.get("thought"))

    def uses_tools(self, reply: Json) -> bool:
        return any(
            any(map(candidate.get, _TOOL_TRACES))
            or any(name in part for part in _parts(candidate) for name in _TOOL_PARTS)
            for candidate in _candidates(reply)
        )

    def open_stream(self, *, hides_usage: bool = False) -> StreamReader:
        return _GeminiStream()

    def error(self, status: int, message: str) -> Json:
        name = _STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE")
        return {"error": {"code": status, "message": message, "status": name}}

    def error_event(self, message: str) -> bytes:
        return data_event(self.error(502, message))

    def reissued(self, reply: Json, request_id: str, *, with_thinking: bool) -> Json:
        candidates = [each if with_thinking else _without_thinking(each) for each in _candidates(reply)]
        return reply | {"candidates": candidates, "usageMetadata": _NO_USAGE, "responseId": request_id}

    def payloads(self, data: bytes) -> Iterable[bytes]:
        return ArrayReader().take(data) if _is_array(data) else super().payloads(data)

    def folded(self, events: list[Json]) -> Json:
        reply: Json = {}
        whole: Json = {}
        parts: list[Json] = []
        for event in events:
            reply |= event
            for candidate in _candidates(event):
                if candidate.get("index") or candidate.keys() & whole.keys() & _OF_ONE_CHUNK:
                    raise Unfoldable
                whole |= candidate
                for part in _parts(candidate):
                    _extend(parts, part)
        return reply | {"candidates": [whole | {"content": {"role": "model", "parts": parts}}]}

    def unfolded(self, reply: Json, *, with_usage: bool) -> Iterator[bytes]:
        yield data_event(reply)

    def as_stream(self, reply: Json, query: str, *, with_usage: bool) -> tuple[str, bytes]:
        if AS_EVENTS in query:
            return super().as_stream(reply, query, with_usage=with_usage)
        return "application/json", dumps([reply])

    def model_list(self, lists: Iterable[Json]) -> Json:
        models = {str(model.get("name")): model for each in lists for model in as_objects(each.get("models"))}
        return {"models": list(models.values())}


def _candidates(reply: Json) -> list[Json]:
    return as_objects(reply.get("candidates"))


def _parts(candidate: Json) -> list[Json]:
    return as_objects(as_object(candidate.get("content")).get("parts"))


def _without_thinking(candidate: Json) -> Json:
    parts = [without(part, ["thoughtSignature"]) for part in _parts(candidate) if not part.get("thought")]
    return candidate | {"content": as_object(candidate.get("content")) | {"parts": parts}}


def _extend(parts: list[Json], part: Json) -> None:
    """Text joins the text before it. A part with a signature must stay as it came."""
    pair = [*parts[-1:], part]
    is_text = all(type(each.get("text")) is str and each.keys() <= {"text", "thought"} for each in pair)
    if parts and is_text and parts[-1].get("thought") == part.get("thought"):
        parts[-1] = part | {"text": parts[-1]["text"] + part["text"]}
    else:
        parts.append(part)


def _stop_reason(reason: object) -> str:
    """Any other, such as a malformed call, leaves the answer unfinished."""
    name = reason if type(reason) is int else as_text(reason)
    return _STOP_REASONS.get(name) or ("refusal" if str(name).endswith(_REFUSALS) else "length")


def _note(outcome: Outcome, chunk: Json) -> bool:
    """Returns whether the reply has stopped. A call alone does not say so."""
    searches = outcome.usage.web_searches
    note_shared(outcome, chunk, cache_is_inside_input=True)
    outcome.usage.web_searches = max(searches, outcome.usage.web_searches)
    reasons = ["refusal"] if as_object(chunk.get("promptFeedback")).get("blockReason") else []
    for candidate in _candidates(chunk):
        if any("functionCall" in part for part in _parts(candidate)):
            note_stop(outcome, "tool_calls")
        if (reason := candidate.get("finishReason")) and reason != "FINISH_REASON_UNSPECIFIED":
            reasons.append(_stop_reason(reason))
    for reason in reasons:
        note_stop(outcome, reason)
    return bool(reasons)


def _is_array(start: bytes) -> bool:
    return start.lstrip().startswith(b"[")


class _GeminiStream(StreamReader):
    """No event marks the end: the reply is complete once it has stopped and the stream has closed."""

    def __init__(self) -> None:
        super().__init__()
        self._array: ArrayReader | None = None
        self._has_begun = self._has_stopped = False

    def feed(self, chunk: bytes) -> bytes:
        if not self._has_begun and chunk.strip():
            self._has_begun, self._array = True, ArrayReader() if _is_array(chunk) else None
        if self._array:
            self._read(self._array.take(chunk))
        else:
            self._read(map(event_data, take_events(self._unfinished, chunk)))
        return chunk

    def finish(self) -> bytes:
        self._read([event_data(self._take_rest())])
        if self._has_stopped:
            note_end(self.outcome)
        return b""

    def broken(self, error_event: bytes) -> bytes:
        return b",%b]" % event_data(error_event) if self._array else super().broken(error_event)

    def _read(self, payloads: Iterable[bytes]) -> None:
        for payload in filter(None, payloads):
            self._has_stopped |= _note(self.outcome, parse(payload))
            if not (self._has_stopped or self.outcome.usage.read_tokens):
                self.outcome.usage.cache_reported = False  # Only the last chunk is sure to tell.


def retry_delay_in(error: bytes) -> float:
    """The seconds in a Google error's `RetryInfo`, which its OpenAI-style endpoint sends too; else 0."""
    return float(found[1]) if (found := _RETRY_DELAY.search(error)) else 0.0
