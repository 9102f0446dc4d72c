"""The outcome of a Messages stream, event by event."""

from warmline.dialects.outcome import Outcome, note_end, note_failure, note_message
from warmline.dialects.shapes import as_object
from warmline.dialects.usage import merge_counts
from warmline.jsonio import Json


class MessageEvents:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.counts: Json = {}
        self.awaits_signature = False

    def note(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                message = as_object(event.get("message"))
                self.counts = as_object(message.get("usage"))
                note_message(self._outcome, message)
            case "content_block_start":
                block = as_object(event.get("content_block"))
                if block.get("type") in ("thinking", "redacted_thinking"):
                    self._note_thinking(block)
            case "content_block_delta":
                delta = as_object(event.get("delta"))
                if self.awaits_signature and delta.get("type") == "signature_delta":
                    self._note_thinking({"type": "thinking", "signature": delta.get("signature")})
            case "message_delta":
                self.counts = merge_counts(self.counts, as_object(event.get("usage")))
                note_message(self._outcome, as_object(event.get("delta")) | {"usage": self.counts})
            case "message_stop":
                note_end(self._outcome)
            case kind if kind == "error" or event.get("error"):
                note_failure(self._outcome)

    def _note_thinking(self, block: Json) -> None:
        note_message(self._outcome, {"content": [block]})
        self.awaits_signature = not self._outcome.thinking_signature
