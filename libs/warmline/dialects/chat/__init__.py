"""OpenAI's Chat Completions."""

from warmline.dialects.base import Dialect
from warmline.dialects.chat.reply import ChatReplies
from warmline.dialects.chat.request import ChatPrompt
from warmline.dialects.chat.typed import ChatReader, ChatWriter
from warmline.v1.common_pb2 import DIALECT_CHAT

CHAT = Dialect(
    id=DIALECT_CHAT,
    name="chat",
    endpoint="/chat/completions",
    prompts=ChatPrompt,
    replies=ChatReplies(),
    writer=ChatWriter,
    reader=ChatReader,
    usual_mode="oai-passthrough",
    marker_styles=("lifetime", "breakpoint"),
    stored_as=True,
)
