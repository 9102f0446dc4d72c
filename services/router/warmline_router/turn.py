"""One request on its way through the pipeline, and how it is first read."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmline import jsonio
from warmline.dialects import Outcome, chat_to_messages
from warmline.errors import InvalidRequest
from warmline.hosts import Hosts, Target
from warmline.jsonio import Json
from warmline.profiles import profile_for
from warmline.prompt import Prompt
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, MODE_OR_BLOCKS, Route
from warmline.v1.stats_pb2 import Layer
from warmline.v1.summarizer_pb2 import GetContextResponse
from warmline_router import headers
from warmline_router.attribution import without_attribution
from warmline_router.healing import Step
from warmline_router.messages import Request
from warmline_router.placement import home

_MAX_MODEL_LENGTH = 512


@dataclass(slots=True, repr=False)
class Turn:
    request: Request
    document: Json  # The client's JSON.
    headers: dict[str, str]  # The client's, without credentials.
    model: str  # The well-known name.
    pool: Sequence[Target]
    target: Target
    route: Route  # What other services are told. It stays the same whichever member of the pool is picked.
    started_at: float
    arrived: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=lambda: os.urandom(12).hex())

    # Both are in the upstream's dialect, and `None` for a request that has no layout, such as Responses.
    own: Prompt | None = None  # As the client would send it directly.
    prompt: Prompt | None = None  # What is laid out. Holding it lets other services share the parse.
    untouched: bool = False  # Bypassed or observed.

    context: GetContextResponse = field(default_factory=GetContextResponse)
    missed_layers: Sequence[Layer.ValueType] = ()
    lacks_summarizer: bool = False  # It did not answer, so `context` is from memory.
    layout: AssembleResponse | None = None
    step: Step = field(default_factory=Step)
    refusals: int = 0
    tried: Sequence[str] = ()  # The members of the pool that this step has been sent to.
    sent: bytes = b""
    sent_headers: dict[str, str] = field(default_factory=dict)

    status: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    first_byte_seconds: float = 0.0
    concluding: "asyncio.Task[None] | None" = None

    @property
    def tenant(self) -> str:
        return self.request.caller.tenant

    @property
    def session(self) -> str:
        return self.layout.session if self.layout else self.request.options.session

    @property
    def sent_layout(self) -> AssembleResponse | None:
        return None if self.untouched or self.step.own else self.layout

    @property
    def is_translated(self) -> bool:
        return self.route.dialect != self.request.dialect

    @property
    def is_edited(self) -> bool:
        own_body = self.own.body if self.own else self.request.body
        return self.sent != own_body or bool(self.sent_layout and self.sent_layout.headers)

    @property
    def client_wants_usage(self) -> bool:
        """A client that gets the upstream's own stream, as it asked for it, gets all of it."""
        we_asked = self.prompt is not None and not self.step.own and _asks_for_usage(self.prompt.fields)
        return _asks_for_usage(self.document) or not (self.is_translated or we_asked)


def read(request: Request, hosts: Hosts, now: float, *, observe: bool) -> Turn:
    """Parses the body, finds its upstreams and translates it if they need that."""
    document = request.document or jsonio.loads(request.body)
    model = document.get("model", "")
    if not isinstance(model, str) or len(model) > _MAX_MODEL_LENGTH:
        raise InvalidRequest(f"model: a string of at most {_MAX_MODEL_LENGTH} characters is required")
    pool = hosts.pool(model, request.dialect, request.caller.provider_key)
    target = home(pool, request.caller.tenant)
    route, passed = target.route, headers.passed_on(request.headers)
    passed.setdefault("content-type", "application/json")
    turn = Turn(request, document, passed, route.known_model or model, pool, target, route, now)
    turn.untouched = observe or request.options.bypass
    if turn.is_translated:
        translated = chat_to_messages(
            document, profile_for(turn.model), system_messages=route.system_messages
        )
        turn.own = Prompt.of(translated, route.dialect).shared()
    elif request.dialect != DIALECT_RESPONSES and not _names_no_model(request, document):
        turn.own = Prompt.of(document, route.dialect).shared(request.body)
    if turn.own and not request.options.bypass:
        fields = turn.own.fields if observe else prepared(turn.own.fields, target)
        turn.prompt = turn.own if fields is turn.own.fields else Prompt.of(fields, route.dialect).shared()
    return turn


def prepared(document: Json, target: Target) -> Json:
    """The router's own two edits. Returns `document` itself if neither applies."""
    if not target.is_claude:
        document = without_attribution(document)
    options = document.get("stream_options") or {}
    must_ask = target.route.dialect == DIALECT_CHAT and target.route.mode != MODE_OR_BLOCKS
    if must_ask and document.get("stream") and isinstance(options, dict) and not _asks_for_usage(document):
        return document | {"stream_options": options | {"include_usage": True}}
    return document


def _names_no_model(request: Request, document: Json) -> bool:
    """Servers with a single model accept that."""
    return request.dialect == DIALECT_CHAT and "model" not in document and "messages" in document


def _asks_for_usage(document: Json) -> bool:
    options = document.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))
