"""What a reply tells the gateway, read the same way from a whole body and from stream events."""

from dataclasses import dataclass, field

from warmline.dialects.shapes import as_object, as_objects, as_text
from warmline.dialects.usage import read_usage
from warmline.jsonio import Json
from warmline.v1.common_pb2 import Usage

_STOP_REASONS = {
    **dict.fromkeys(("tool_use", "tool_calls", "function_call"), "tool_call"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_context_window_exceeded", "length"), "length"),
    **dict.fromkeys(("pause_turn", "compaction", "server_timeout"), "length"),  # The answer is unfinished.
    **dict.fromkeys(("refusal", "content_filter"), "refusal"),
    **dict.fromkeys(("error", "schema_enforcement_failed", "abort", "insufficient_system_resource"), "error"),
}
_PRECEDENCE = ("", "end", "tool_call", "length", "refusal", "error")  # When a reply gives several.


@dataclass(slots=True)
class Outcome:
    usage: Usage = field(default_factory=Usage)
    stop_reason: str = ""  # end, tool_call, length, refusal or error; empty until one is known.
    complete: bool = False  # The reply arrived to its end, without an error.
    thinking_signature: str = ""  # Of the first thinking block; its data, if it is redacted.
    served_by: str = ""  # The provider that OpenRouter chose.


def note_message(outcome: Outcome, message: Json) -> None:
    """A Messages reply, or the part of one that an event holds."""
    _note_shared(outcome, message, cache_is_inside_input=False)
    for block in as_objects(message.get("content")):
        if block.get("type") in ("thinking", "redacted_thinking"):
            _note_signature(outcome, block)
    _note_stop(outcome, message.get("stop_reason"))


def note_completion(outcome: Outcome, completion: Json) -> None:
    """A Chat reply or chunk."""
    _note_shared(outcome, completion, cache_is_inside_input=True)
    for choice in as_objects(completion.get("choices")):
        message = as_object(choice.get("message") or choice.get("delta"))
        for detail in as_objects(message.get("reasoning_details") or message.get("thinking_blocks")):
            _note_signature(outcome, detail)
        if message.get("refusal"):
            _note_stop(outcome, "refusal")
        if message.get("tool_calls"):  # Some servers say "stop" after a tool call.
            _note_stop(outcome, "tool_calls")
        _note_stop(outcome, "error" if choice.get("error") else choice.get("finish_reason"))


def note_response(outcome: Outcome, response: Json) -> None:
    """A Responses reply, or the copy of it in an event."""
    _note_shared(outcome, response, cache_is_inside_input=True)
    match response.get("status"):
        case "completed":
            items = as_objects(response.get("output"))
            if any(as_text(item.get("type")).endswith("_call") and "call_id" in item for item in items):
                _note_stop(outcome, "tool_calls")
            parts = (part for item in items for part in as_objects(item.get("content")))
            _note_stop(outcome, "refusal" if any(part.get("type") == "refusal" for part in parts) else "end")
        case "incomplete":
            filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
            _note_stop(outcome, "refusal" if filtered else "length")
        case "failed" | "cancelled":
            note_failure(outcome)


def note_failure(outcome: Outcome) -> None:
    outcome.stop_reason, outcome.complete = "error", False


def note_end(outcome: Outcome) -> None:
    outcome.complete = outcome.stop_reason != "error"


def _note_shared(outcome: Outcome, document: Json, *, cache_is_inside_input: bool) -> None:
    usage = read_usage(document, cache_is_inside_input=cache_is_inside_input)
    if usage is not None:
        outcome.usage = usage
    outcome.served_by = as_text(document.get("provider")) or outcome.served_by
    if document.get("error") or document.get("type") == "error":
        note_failure(outcome)


def _note_signature(outcome: Outcome, block: Json) -> None:
    outcome.thinking_signature = outcome.thinking_signature or as_text(
        block.get("signature") or block.get("data")
    )


def _note_stop(outcome: Outcome, reason: object) -> None:
    if not as_text(reason):
        return
    stop_reason = _STOP_REASONS.get(as_text(reason), "end")
    if stop_reason == "error":
        note_failure(outcome)
    else:
        outcome.stop_reason = max(outcome.stop_reason, stop_reason, key=_PRECEDENCE.index)
