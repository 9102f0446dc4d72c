"""What goes into the pipeline and what comes out, whether the client speaks HTTP or gRPC."""

import os
import re
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from propcache.api import cached_property

from warmline.auth import Caller
from warmline.dialects import Dialect, Prompt, Translation, translation
from warmline.dialects.writing import without_attribution
from warmline.upstreams.resolving import Target
from warmline.v1.common_pb2 import Options, Usage
from warmline_router.sending.headers import passed_on

_VERSION = re.compile(r"^/v1\w*")


class Spoken(NamedTuple):
    """A request in its upstream's dialect."""

    translation: Translation
    own: Prompt  # As the client would send it directly.
    prompt: Prompt  # What is laid out: it asks for usage, and has no line meant for another vendor.


class HeldTurns(NamedTuple):
    """What `--hold-window` has made of a request."""

    body: bytes = b""  # The client's, with the turns put back. Empty if there are none.
    messages: int = 0
    tokens: int = 0
    holds_from_here: bool = False  # None are, but those that it drops next will be.


NOTHING_HELD = HeldTurns()


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """The client's. It is parsed once, unless `release` has let go of that."""

    caller: Caller
    dialect: Dialect
    headers: Mapping[str, str]  # With lower-case names.
    body: bytes
    options: Options
    started_at: float
    is_observed: bool
    path: str = ""
    query: str = ""
    volatile: Sequence[str] = ()
    held: HeldTurns = NOTHING_HELD
    is_typed: bool = False  # It came as a typed conversation.
    arrived: float = field(default_factory=time.monotonic, init=False)
    id: str = field(default_factory=lambda: os.urandom(12).hex(), init=False)
    _spoken: dict[object, Spoken] = field(default_factory=dict, init=False)

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    @property
    def resource(self) -> str:
        """The path, without the version that some dialects keep in it."""
        return _VERSION.sub("", self.path)

    @cached_property
    def is_untouched(self) -> bool:
        return self.is_observed or self.options.bypass

    @cached_property
    def as_router(self) -> Caller:
        return self.caller.through_service()

    @cached_property
    def passed_headers(self) -> dict[str, str]:
        """The client's, without its credentials."""
        return passed_on(self.headers)

    @cached_property
    def prompt(self) -> Prompt:
        return self.dialect.read(self.body, self.path)

    def with_(self, **changes: Any) -> "Request":
        """The same request, with its id and its parse. The changes must leave its body and path alone."""
        request = replace(self, **changes)
        vars(request).update(prompt=self.prompt, arrived=self.arrived, id=self.id)
        return request

    def spoken_to(self, target: Target) -> Spoken:
        system_messages = target.route.system_messages
        if (spoken := self._spoken.get(key := (target.model, target.provider, system_messages))) is None:
            between = translation(self.dialect, target.dialect, self.prompt)
            own = prompt = between.request(self.prompt, target.profile, system_messages=system_messages)
            if self.held.body:
                longer = self.dialect.read(self.held.body, self.path)
                prompt = between.request(longer, target.profile, system_messages=system_messages)
            if not self.is_untouched:
                prompt = prompt if target.is_claude else without_attribution(prompt)
                prompt = prompt if target.provider.facts.reports_usage else prompt.asking_for_usage()
            spoken = self._spoken[key] = Spoken(between, own, prompt)
        return spoken

    def release(self) -> None:
        """A parse is several times its body, and is not needed while the upstream works. A retry is rare."""
        vars(self).pop("prompt", None)
        self._spoken.clear()


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[str, str]
    body: bytes | None  # None: the body follows, in chunks.
    usage: Usage | None = None  # Of a stream: set once it has ended.
    is_overloaded: bool = False  # The upstream said so.
    target: Target | None = None  # Who answered, if an upstream did.


# A `Response`, then its chunks if it is a stream. Closing this cancels the call.
Parts = AsyncGenerator[Response | bytes, None]
