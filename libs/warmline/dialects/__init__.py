"""The providers' wire formats, and Chat spoken to a Messages upstream. Nothing here does I/O.

A dialect is a `warmline.v1.common_pb2.Dialect` value. The client's and the upstream's are equal, or
the client speaks Chat and the upstream Messages.

Requests (a malformed or unsupported one raises `InvalidRequest`):
    chat_to_messages(document, profile, system_messages=...) -> Json   shares values with its input
    typed_request(conversation, dialect) -> Json                       leaves `volatile` out

Replies (whatever the upstream sends, these never raise):
    read_reply(body, upstream, client) -> (body for the client, Outcome)
    reply_text(body, dialect) -> str
    models_to_chat(body) -> bytes
    open_stream(upstream, client, client_wants_usage=...) -> StreamReader
        Send on what `feed(chunk)` returns, which may be empty, and at the end what `finish()` returns.
        `outcome` is valid at any moment.

Errors:
    error_body(dialect, status, message) -> bytes
    error_event(dialect, message) -> bytes       ends a stream that broke
    translate_error(body, status) -> bytes       Messages to Chat

Stored answers:
    fold_stream(data, dialect) -> bytes | None   a whole stream as a plain reply; None unless complete
    as_stream(reply, dialect, include_usage=...) -> bytes   `InvalidRequest` if nested too deeply to write
"""

from warmline.dialects.error_formats import error_body, error_event, translate_error
from warmline.dialects.outcome import Outcome
from warmline.dialects.replies import models_to_chat, read_reply, reply_text
from warmline.dialects.sse import StreamReader
from warmline.dialects.stored import as_stream, fold_stream
from warmline.dialects.streams import open_stream
from warmline.dialects.translate.request import chat_to_messages
from warmline.dialects.typed import typed_request

__all__ = [
    "Outcome",
    "StreamReader",
    "as_stream",
    "chat_to_messages",
    "error_body",
    "error_event",
    "fold_stream",
    "models_to_chat",
    "open_stream",
    "read_reply",
    "reply_text",
    "translate_error",
    "typed_request",
]
