"""From the configured upstreams to the places that can serve a model. Host facts are in `hosts.toml`."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.resources import files
from urllib.parse import urlsplit

from warmline.errors import InvalidRequest, Misconfigured, NotFound
from warmline.models.profiles import profile_for
from warmline.settings import Settings
from warmline.settings.upstreams import Upstream
from warmline.v1 import common_pb2 as common
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_MESSAGES, DIALECT_RESPONSES, Dialect, Route

ANTHROPIC_VERSION = "2023-06-01"
ENDPOINTS = {
    DIALECT_MESSAGES: "/messages",
    DIALECT_CHAT: "/chat/completions",
    DIALECT_RESPONSES: "/responses",
}
MODES = {
    "anthropic-bp": common.MODE_ANTHROPIC_BP,
    "or-blocks": common.MODE_OR_BLOCKS,
    "oai-passthrough": common.MODE_OAI_PASSTHROUGH,
}
TTLS = {"none": common.TTL_NONE, "5m": common.TTL_5M, "1h": common.TTL_1H}


@dataclass(frozen=True, slots=True)
class HostFacts:
    mode: str | None = None
    base_path: str = ""
    key_prefix: str = ""
    key_headers: Sequence[str] = ("x-api-key", "authorization")  # For Messages. Relays read either.
    messages_only: bool = False
    system_messages: bool = False
    openai_cache_fields: bool = False


_DATA = tomllib.loads(files(__package__).joinpath("hosts.toml").read_text("utf-8"))
_KNOWN = {name: HostFacts(**facts) for name, facts in _DATA["hosts"].items()}
_OTHER_VENDORS = re.compile(_DATA["other_vendors"], re.IGNORECASE)
_ENDPOINT = re.compile(f"({'|'.join(ENDPOINTS.values())})$")
_VERSIONED = re.compile(r"/v\d\w*(/openai)?$")


class Host:
    """One upstream, with its settings laid over what is known about its host."""

    def __init__(self, upstream: Upstream, default_mode: str | None = None, is_shared: bool = False) -> None:
        address = urlsplit(upstream.url)
        path = address.path.rstrip("/")
        self.settings, self.hostname = upstream, address.hostname or ""
        self.name = upstream.name or address.netloc.lower()
        self.facts = _KNOWN.get(self.hostname, HostFacts())
        self.mode = upstream.mode or default_mode or self.facts.mode
        self.key, self.is_shared = _configured_key(upstream), is_shared
        self.messages_only = self.facts.messages_only or path.endswith(("/messages", "/anthropic"))
        self._base, self._query = f"{address.scheme}://{address.netloc}{self._base_path(path)}", address.query

    def url(self, path: str, query: str = "") -> str:
        """`path` is what follows the version, such as `/models`."""
        query = "&".join(filter(None, (self._query, query)))
        return f"{self._base}{path}?{query}" if query else self._base + path

    def key_headers(self, key: str, dialect: Dialect.ValueType) -> dict[str, str]:
        names = self.facts.key_headers if dialect == DIALECT_MESSAGES else ("authorization",)
        return {name: f"Bearer {key}" if name == "authorization" else key for name in names if key}

    def names(self, model: str) -> bool:
        patterns = (*self.settings.models, *self.settings.aliases)
        return any(model == each or fnmatchcase(model.lower(), each.lower()) for each in patterns)

    def _base_path(self, path: str) -> str:
        """People paste a host, a base with or without its version, or a whole endpoint."""
        if _ENDPOINT.search(path) or _VERSIONED.search(path):
            return _ENDPOINT.sub("", path)
        return self.facts.base_path if self.facts.base_path.startswith(path or "/") else f"{path}/v1"


@dataclass(frozen=True, slots=True)
class Target:
    """A host, as it serves one model to clients of one dialect. It is shared, so never change its route."""

    host: Host = field(repr=False)
    route: Route
    is_claude: bool
    self_hosted: bool

    @property
    def is_relay(self) -> bool:
        return self.host.hostname not in _KNOWN and not self.self_hosted

    def headers(self, key: str) -> dict[str, str]:
        """All that a call of the gateway's own needs."""
        version = {"anthropic-version": ANTHROPIC_VERSION} if self.route.dialect == DIALECT_MESSAGES else {}
        return {
            "content-type": "application/json",
            **version,
            **self.host.key_headers(key, self.route.dialect),
        }


class Hosts:
    def __init__(self, settings: Settings) -> None:
        self.configured = [Host(each, settings.mode, settings.needs_keys) for each in settings.upstreams]
        self._by_key = {
            facts.key_prefix: Host(Upstream(url=f"https://{name}"), settings.mode)
            for name, facts in _KNOWN.items()
            if facts.key_prefix
        }
        self._pool = lru_cache(maxsize=1024)(self._find_pool)
        _tell_apart(self.configured)

    def pool(self, model: str, dialect: Dialect.ValueType, key: str = "") -> Sequence[Target]:
        """Everywhere that a request may go. An unspecified dialect asks for the upstream's own."""
        return self._pool(model, dialect, self._prefix_of(key))

    def reachable(self, key: str) -> Sequence[Host]:
        """The configured hosts, or the one that the key belongs to."""
        if hosts := self.configured or [
            host for start, host in self._by_key.items() if key.startswith(start)
        ]:
            return hosts
        raise InvalidRequest(
            "Warmline does not know where to send this key: start it with --upstream URL. "
            f"Only keys that begin with {' or '.join(self._by_key)} need none"
        )

    def _prefix_of(self, key: str) -> str:
        return next((prefix for prefix in self._by_key if key.startswith(prefix)), "")

    def _find_pool(self, model: str, dialect: Dialect.ValueType, key_prefix: str) -> Sequence[Target]:
        hosts = self.reachable(key_prefix)
        serving = [host for host in hosts if host.names(model)]
        serving = serving or [host for host in hosts if not (model and host.settings.models)]
        if not serving:
            raise NotFound(f"no upstream is configured for the model {model!r}")
        suited = [host for host in serving if host.key or host.facts.key_prefix == key_prefix]
        targets = [target_for(host, model, dialect) for host in suited or serving]
        first = targets[0].route  # One layout must suit every member.
        return [
            each for each in targets if (each.route.mode, each.route.dialect) == (first.mode, first.dialect)
        ]


def target_for(host: Host, model: str, client: Dialect.ValueType) -> Target:
    chosen = host.settings
    known_model = chosen.aliases.get(model, "")
    family = profile_for(known_model or model).family
    is_foreign = family != "claude" and (
        family != "other" or bool(_OTHER_VENDORS.search(known_model or model))
    )
    mode, dialect = _mode_and_dialect(host, client, is_foreign)
    route = Route(
        upstream=host.name,
        url=host.url(ENDPOINTS[dialect]),
        mode=MODES[mode],
        dialect=dialect,
        known_model=known_model,
        pin=chosen.pin,
        max_ttl=TTLS[chosen.max_ttl],
        system_messages=_either(
            chosen.system_messages, host.facts.system_messages and dialect == DIALECT_MESSAGES
        ),
        openai_cache_fields=_either(chosen.openai_cache_fields, host.facts.openai_cache_fields),
    )
    is_claude = family == "claude" or (not is_foreign and mode == "anthropic-bp")
    looks_self_hosted = is_private(host.hostname) and not is_claude and family not in ("openai", "gemini")
    self_hosted = _either(chosen.self_hosted, looks_self_hosted)
    route.cache_salt = _either(chosen.cache_salt, self_hosted and host.is_shared)
    return Target(host, route, is_claude, self_hosted)


def is_private(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_private
    except ValueError:
        return "." not in hostname or hostname.endswith((".local", ".localhost", ".internal", ".svc", ".lan"))


def _mode_and_dialect(
    host: Host, client: Dialect.ValueType, is_foreign: bool
) -> tuple[str, Dialect.ValueType]:
    if client == DIALECT_RESPONSES:
        return host.mode or "oai-passthrough", client
    if client == DIALECT_MESSAGES:
        return host.mode or "anthropic-bp", client
    usual = "anthropic-bp" if host.messages_only or not client else "oai-passthrough"
    mode = host.mode or usual
    if mode != "anthropic-bp":
        return mode, DIALECT_CHAT
    if is_foreign and not host.messages_only:  # Relays serve other vendors' models over Chat.
        return "oai-passthrough", DIALECT_CHAT
    return mode, DIALECT_MESSAGES


def _configured_key(upstream: Upstream) -> str:
    key = (
        upstream.api_key.get_secret_value() if upstream.api_key else os.environ.get(upstream.api_key_env, "")
    )
    if upstream.api_key_env and not key.strip():
        raise Misconfigured("upstreams.api_key_env: the environment variable that it names is not set")
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise Misconfigured("upstreams.api_key: a key is one line of ASCII")
    return key.strip()


def _tell_apart(hosts: list[Host]) -> None:
    """Several keys or paths on one host are separate caches, so each needs a name of its own."""
    names = [host.name for host in hosts]
    for index, host in enumerate(hosts):
        if earlier := names[:index].count(host.name):
            host.name += f"#{earlier + 1}"


def _either(configured: bool | None, known: bool) -> bool:
    return known if configured is None else configured
