"""Which replies may be kept."""

from warmline.dialects import read_reply, reply_text
from warmline.dialects.shapes import as_object, as_objects, parse
from warmline.prompt.blocks import THINKING_KINDS
from warmline.v1.common_pb2 import Dialect

_PLAIN_BLOCKS = ("text", *THINKING_KINDS)
_CALL_FIELDS = ("tool_calls", "function_call")


def reason_not_to_store(reply: bytes, dialect: Dialect.ValueType, max_bytes: int) -> str:
    """Empty for a reply that may be served again."""
    if len(reply) > max_bytes:
        return "the reply is larger than answers.max_answer_bytes"
    _, outcome = read_reply(reply, dialect, dialect)
    if outcome.stop_reason == "tool_call" or _uses_tools(reply):
        return "the reply calls a tool"
    if not outcome.complete or outcome.stop_reason != "end" or not reply_text(reply, dialect).strip():
        return "the reply is not a complete answer"
    return ""


def _uses_tools(reply: bytes) -> bool:
    """The stop reason does not show tools that the provider ran itself, such as a web search."""
    document = parse(reply)
    messages = [as_object(choice.get("message")) for choice in as_objects(document.get("choices"))]
    return any(message.get(field) for message in messages for field in _CALL_FIELDS) or any(
        block.get("type") not in _PLAIN_BLOCKS for block in as_objects(document.get("content"))
    )
