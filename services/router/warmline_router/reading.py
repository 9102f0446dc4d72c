"""A request's JSON, parsed and, if its upstream needs that, translated."""

from contextlib import suppress
from dataclasses import dataclass

from warmline.dialects import chat_to_messages
from warmline.dialects.translate.tools import CallStyle, call_style
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.models.profiles import profile_for
from warmline.prompt.blocks import Prompt, tokens_in
from warmline.upstreams.hosts import Target
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, MODE_OR_BLOCKS
from warmline_router.attribution import without_attribution
from warmline_router.messages import Request


@dataclass(frozen=True, slots=True, repr=False)
class Reading:
    document: Json  # The client's.
    # Both are in the upstream's dialect, and `None` for a request that has no layout, such as Responses.
    own: Prompt | None  # As the client would send it directly.
    prompt: Prompt | None  # What is laid out. While it is held, other services share its parse.


@dataclass(frozen=True, slots=True, repr=False)
class Gist:
    """The little of a reading that is needed once the request has been sent."""

    body: bytes  # Of what was laid out.
    is_streamed: bool
    client_asks_for_usage: bool
    we_ask_for_usage: bool
    call_style: CallStyle
    client_marked_share: float | None  # How far into a Claude prompt the client's own markers reach.


def reading_of(request: Request, document: Json, target: Target, *, observe: bool) -> Reading:
    route, own = target.route, None
    if route.dialect != request.dialect:
        profile = profile_for(route.known_model or document.get("model", ""))
        translated = chat_to_messages(document, profile, system_messages=route.system_messages)
        own = Prompt.of(translated, route.dialect).shared()
    elif request.dialect != DIALECT_RESPONSES and not _names_no_model(request, document):
        own = Prompt.of(document, route.dialect).shared(request.body)
    if own is None or request.options.bypass:
        return Reading(document, own, None)
    fields = own.fields if observe else prepared(own.fields, target)
    return Reading(document, own, own if fields is own.fields else Prompt.of(fields, route.dialect).shared())


def gist_of(reading: Reading, target: Target) -> Gist:
    prompt, marked = reading.prompt, reading.prompt or reading.own
    return Gist(
        body=prompt.body if prompt else b"",
        is_streamed=bool(reading.document.get("stream")),
        client_asks_for_usage=_asks_for_usage(reading.document),
        we_ask_for_usage=prompt is not None and _asks_for_usage(prompt.fields),
        call_style=call_style(reading.document),
        client_marked_share=_marked_share(marked) if marked and target.is_claude else None,
    )


def prepared(document: Json, target: Target) -> Json:
    """The router's own two edits. Returns `document` itself if neither applies."""
    if not target.is_claude:
        document = without_attribution(document)
    options = document.get("stream_options") or {}
    must_ask = target.route.dialect == DIALECT_CHAT and target.route.mode != MODE_OR_BLOCKS
    if must_ask and document.get("stream") and isinstance(options, dict) and not _asks_for_usage(document):
        return document | {"stream_options": options | {"include_usage": True}}
    return document


def _marked_share(prompt: Prompt) -> float | None:
    with suppress(InvalidRequest):
        if prompt.marks_itself:
            if prompt.fields.get("cache_control") or not prompt.tokens:
                return 1
            last = max(index for index, block in enumerate(prompt.blocks) if block.marker)
            return tokens_in(prompt.blocks[: last + 1]) / prompt.tokens
    return None


def _names_no_model(request: Request, document: Json) -> bool:
    """Servers with a single model accept that."""
    return request.dialect == DIALECT_CHAT and "model" not in document and "messages" in document


def _asks_for_usage(document: Json) -> bool:
    options = document.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))
