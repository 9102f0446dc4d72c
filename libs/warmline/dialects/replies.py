"""Replies that arrive whole."""

from datetime import datetime

from warmline import jsonio
from warmline.dialects.outcome import Outcome, note_completion, note_end, note_message, note_response
from warmline.dialects.shapes import as_object, as_objects, as_text, parse
from warmline.dialects.translate.reply import joined_text, message_to_chat
from warmline.dialects.translate.tools import USUAL_CALLS, CallStyle
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, Dialect

_READERS = {DIALECT_CHAT: note_completion, DIALECT_RESPONSES: note_response}


def read_reply(
    body: bytes, upstream: Dialect.ValueType, client: Dialect.ValueType, style: CallStyle = USUAL_CALLS
) -> tuple[bytes, Outcome]:
    document, outcome = parse(body), Outcome()
    _READERS.get(upstream, note_message)(outcome, document)
    is_message = upstream not in _READERS and isinstance(document.get("content"), list)
    if outcome.stop_reason or is_message or document.get("choices"):
        note_end(outcome)
    if is_message and client == DIALECT_CHAT:
        body = jsonio.dumps(message_to_chat(document, outcome, style))
    return body, outcome


def reply_text(body: bytes, dialect: Dialect.ValueType) -> str:
    """What the model said, without its thinking or tool calls."""
    document = parse(body)
    if dialect == DIALECT_RESPONSES:
        return "".join(
            joined_text(as_objects(item.get("content"))) for item in as_objects(document.get("output"))
        )
    if dialect == DIALECT_CHAT:
        choices = as_objects(document.get("choices"))
        document = as_object(choices[0].get("message")) if choices else {}
    return as_text(document.get("content")) or joined_text(as_objects(document.get("content")))


def models_to_chat(body: bytes) -> bytes:
    """Anthropic's model list with the fields that OpenAI's has."""
    listing = parse(body)
    if not isinstance(listing.get("data"), list):
        return body
    models = [
        {"object": "model", "created": _timestamp(model.get("created_at")), "owned_by": "anthropic"} | model
        for model in as_objects(listing["data"])
    ]
    return jsonio.dumps({"object": "list", "data": models})


def _timestamp(date: object) -> int:
    try:
        return int(datetime.fromisoformat(as_text(date)).timestamp())
    except (ValueError, OverflowError):
        return 0
