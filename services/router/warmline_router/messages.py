"""What goes into the pipeline and what comes out, whether the client speaks HTTP or gRPC."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from warmline.auth import Caller
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.v1.common_pb2 import TTL_1H, TTL_5M, TTL_UNSPECIFIED, Dialect, Options, Ttl, Usage

_SWITCHES = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "false", "no", "0"), False
)
_LIFETIMES = {"": TTL_UNSPECIFIED, "5m": TTL_5M, "1h": TTL_1H}


@dataclass(slots=True, repr=False)
class Request:
    caller: Caller
    dialect: Dialect.ValueType
    headers: Mapping[str, str]  # With lower-case names.
    body: bytes
    options: Options
    query: str = ""
    volatile: Sequence[str] = ()
    document: Json | None = None  # The body, if it has been parsed already.
    is_fallback: bool = False


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[str, str]
    body: bytes | None  # None: the body follows, in chunks.
    usage: Usage | None = None  # Of a stream: set once it has ended.


# A `Response`, then its chunks if it is a stream. Closing this cancels the call.
Parts = AsyncGenerator[Response | bytes, None]


def options_from(headers: Mapping[str, str]) -> Options:
    return Options(
        session=headers.get("x-warmline-session", ""),
        bypass=bool(_switch(headers, "x-warmline-bypass")),
        compaction=_switch(headers, "x-warmline-compaction"),
        answers=headers.get("x-warmline-answers", "").strip().lower(),
        version=headers.get("x-warmline-version", ""),
        warm=_lifetime(headers, "x-warmline-warm"),
    )


def _lifetime(headers: Mapping[str, str], name: str) -> Ttl.ValueType:
    if (ttl := _LIFETIMES.get(headers.get(name, "").strip().lower())) is None:
        raise InvalidRequest(f"{name}: `5m` or `1h` is required")
    return ttl


def _switch(headers: Mapping[str, str], name: str) -> bool | None:
    if not (value := headers.get(name, "").strip().lower()):
        return None
    if value not in _SWITCHES:
        raise InvalidRequest(f"{name}: `on` or `off` is required")
    return _SWITCHES[value]
