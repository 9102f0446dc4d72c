"""One request on its way through the pipeline."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmline import jsonio
from warmline.dialects import Outcome
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.prompt.blocks import Prompt
from warmline.upstreams.hosts import Hosts, Target
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline.v1.common_pb2 import Route
from warmline.v1.stats_pb2 import Layer
from warmline.v1.summarizer_pb2 import GetContextResponse
from warmline_router.messages import Request
from warmline_router.reading import Gist, Reading, gist_of, reading_of
from warmline_router.routing.healing import Step
from warmline_router.routing.ranking import home
from warmline_router.sending import headers

_MAX_MODEL_LENGTH = 512


@dataclass(slots=True, repr=False)
class Turn:
    request: Request
    headers: dict[str, str]  # The client's, without credentials.
    model: str  # The well-known name.
    pool: Sequence[Target]
    target: Target
    route: Route  # What other services are told. It stays the same whichever member of the pool is picked.
    started_at: float
    is_observed: bool
    arrived: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=lambda: os.urandom(12).hex())

    _reading: Reading | None = None
    _gist: Gist | None = None

    context: GetContextResponse = field(default_factory=GetContextResponse)
    missed_layers: Sequence[Layer.ValueType] = ()
    lacks_summarizer: bool = False  # It did not answer, so `context` is from memory.
    awaits_summary: bool = False  # It does not fit the model until one has been written.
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

    def shed(self) -> None:
        """Lets go of all but the gist while the upstream works. A retry, which is rare, parses again."""
        self._gist, self._reading = self.gist, None
        if self.layout:  # A message frees its memory only as a whole.
            self.layout.ClearField("body")
            self.layout = AssembleResponse.FromString(self.layout.SerializeToString())

    @property
    def reading(self) -> Reading:
        if self._reading is None:
            document = self.request.document or jsonio.loads(self.request.body)
            self._reading = reading_of(self.request, document, self.target, observe=self.is_observed)
        return self._reading

    @property
    def gist(self) -> Gist:
        return self._gist or gist_of(self.reading, self.target)

    @property
    def document(self) -> Json:
        return self.reading.document

    @property
    def own(self) -> Prompt | None:
        return self.reading.own

    @property
    def prompt(self) -> Prompt | None:
        return self.reading.prompt

    @property
    def untouched(self) -> bool:
        return self.is_observed or self.request.options.bypass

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
        we_asked = self.gist.we_ask_for_usage and not self.step.own
        return self.gist.client_asks_for_usage or not (self.is_translated or we_asked)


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
    turn = Turn(request, passed, route.known_model or model, pool, target, route, now, observe)
    turn._reading = reading_of(request, document, target, observe=observe)
    return turn
