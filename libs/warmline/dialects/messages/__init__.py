"""Anthropic's Messages."""

from warmline.dialects.base import Dialect
from warmline.dialects.messages.reply import MessagesReplies
from warmline.dialects.messages.request import MessagesPrompt
from warmline.dialects.messages.typed import MessagesReader, MessagesWriter
from warmline.v1.common_pb2 import DIALECT_MESSAGES

MESSAGES = Dialect(
    id=DIALECT_MESSAGES,
    name="messages",
    endpoint="/messages",
    counting_endpoint="/messages/count_tokens",
    prompts=MessagesPrompt,
    replies=MessagesReplies(),
    writer=MessagesWriter,
    reader=MessagesReader,
    usual_mode="anthropic-bp",
    key_headers=("x-api-key", "authorization"),  # Relays read either.
    headers={"anthropic-version": "2023-06-01"},
    marker_styles=("lifetime",),
    binds_with_betas=True,
    stored_as=False,
)
