"""Which headers cross the gateway: all, but for those that belong to one hop or to Warmline."""

from collections.abc import Mapping

from warmline.auth import CREDENTIAL_HEADERS, GATEWAY_KEY_PREFIX
from warmline.upstreams.hosts import ANTHROPIC_VERSION, Host
from warmline.v1.common_pb2 import DIALECT_MESSAGES, Dialect
from warmline_router.messages import Request

_ONE_HOP = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
        *(
            "proxy-authorization",
            "proxy-authenticate",
            "proxy-connection",
            "content-length",
            "content-encoding",
        ),
    }
)
# `origin` names a page that called the gateway. A provider would take it for a page that calls it directly.
_NOT_SENT = _ONE_HOP | {"host", "expect", "cookie", "accept-encoding", "origin", *CREDENTIAL_HEADERS}
_NOT_RETURNED = _ONE_HOP | {"set-cookie", "alt-svc", "strict-transport-security"}
_OTHER_KEYS = ("api-key", "x-goog-api-key")


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """The client's headers, without its credentials."""
    this_hop = headers.get("connection", "").lower().replace(" ", "").split(",")
    return {
        name: value
        for name, value in headers.items()
        if name not in _NOT_SENT
        and name not in this_hop
        and not name.startswith("x-warmline-")
        and not (name in _OTHER_KEYS and value.startswith(GATEWAY_KEY_PREFIX))
    }


def for_services(passed: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in passed.items() if name not in _OTHER_KEYS}


def for_upstream(
    request: Request, passed: Mapping[str, str], host: Host, dialect: Dialect.ValueType
) -> dict[str, str]:
    headers = {**passed, "accept-encoding": "identity", **_credentials(request, host, dialect)}
    if dialect == DIALECT_MESSAGES:
        headers.setdefault("anthropic-version", ANTHROPIC_VERSION)
    return headers


def for_client(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name not in _NOT_RETURNED and not name.startswith("access-control-")
    }


def uses_configured_key(request: Request, host: Host) -> bool:
    return bool(host.key) and request.caller.may_use_configured_keys


def _credentials(request: Request, host: Host, dialect: Dialect.ValueType) -> dict[str, str]:
    if uses_configured_key(request, host):
        return host.key_headers(host.key, dialect)
    key = request.caller.provider_key
    if key and request.dialect == DIALECT_MESSAGES:  # The header matters: OAuth tokens go only as bearers.
        sent = {name: request.headers.get(name, "") for name in ("x-api-key", "authorization")}
        if own := {
            name: value
            for name, value in sent.items()
            if value and not value.split()[-1].startswith(GATEWAY_KEY_PREFIX)
        }:
            return own
    return host.key_headers(key, dialect)
