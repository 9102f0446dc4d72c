"""OpenAI's Responses."""

from warmline.dialects.base import Dialect
from warmline.dialects.responses.reply import ResponsesReplies
from warmline.dialects.responses.request import ResponsesPrompt
from warmline.dialects.responses.typed import ResponsesReader, ResponsesWriter
from warmline.v1.common_pb2 import DIALECT_RESPONSES

RESPONSES = Dialect(
    id=DIALECT_RESPONSES,
    name="responses",
    endpoint="/responses",
    counting_endpoint="/responses/input_tokens",
    prompts=ResponsesPrompt,
    replies=ResponsesReplies(),
    writer=ResponsesWriter,
    reader=ResponsesReader,
    usual_mode="oai-passthrough",
    marker_styles=("breakpoint",),
    stored_as="responses",
)
