"""Which replies may be kept."""

from warmline.dialects import dialect_of
from warmline.dialects.shapes import parse
from warmline.v1.common_pb2 import Dialect


def reason_not_to_store(body: bytes, dialect: Dialect.ValueType, max_bytes: int) -> str:
    """Empty for a reply that may be served again."""
    if len(body) > max_bytes:
        return "the reply is larger than answers.max_answer_bytes"
    replies, reply = dialect_of(dialect).replies, parse(body)
    outcome = replies.outcome(reply)
    if outcome.stop_reason == "tool_call" or replies.uses_tools(reply):
        return "the reply calls a tool"
    if not outcome.complete or outcome.stop_reason != "end" or not replies.text(reply).strip():
        return "the reply is not a complete answer"
    return ""
