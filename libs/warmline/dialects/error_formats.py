"""Errors as each dialect's clients expect them."""

from warmline import jsonio
from warmline.dialects.shapes import as_object, as_text, parse
from warmline.dialects.sse import data_event, named_event
from warmline.jsonio import Json
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, Dialect

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_MAX_QUOTED_BYTES = 1000


def error_body(dialect: Dialect.ValueType, status: int, message: str) -> bytes:
    return jsonio.dumps(_error(dialect, status, message))


def error_event(dialect: Dialect.ValueType, message: str) -> bytes:
    """It opens with a blank line, because the stream may have broken inside an event."""
    error = _error(dialect, 502, message)
    if dialect == DIALECT_RESPONSES:  # The SDK raises on `error`; the documented fields are beside it.
        error |= {
            "type": "error",
            "code": "server_error",
            "message": message,
            "param": None,
            "sequence_number": 0,
        }
    return b"\n\n" + (data_event(error) if dialect == DIALECT_CHAT else named_event(error))


def translate_error(body: bytes, status: int) -> bytes:
    """A Messages error as a Chat error, with the wording unchanged: clients act on it."""
    document = parse(body)
    wording = as_text(document.get("error")) or body[:_MAX_QUOTED_BYTES].decode(errors="replace").strip()
    return jsonio.dumps(error_to_chat(document, status, wording or f"the upstream answered {status}"))


def error_to_chat(document: Json, status: int, fallback: str) -> Json:
    result = _error(DIALECT_CHAT, status, fallback)
    error = as_object(document.get("error"))
    wording = {key: as_text(error.get(key)) or result["error"][key] for key in ("message", "type")}
    result["error"] |= error | wording
    if request_id := as_text(document.get("request_id")):
        result["request_id"] = request_id
    return result


def _error(dialect: Dialect.ValueType, status: int, message: str) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if 400 <= status < 500 else "api_error")
    if dialect in (DIALECT_CHAT, DIALECT_RESPONSES):
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return {"type": "error", "error": {"type": kind, "message": message}}
