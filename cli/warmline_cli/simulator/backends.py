"""Chooses which of a host's backends, each with its own cache, serves a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle

from cachetools import LRUCache
from xxhash import xxh3_64_intdigest

from warmline.errors import InvalidRequest
from warmline.jsonio import Json, dumps
from warmline_cli.simulator.cache import Cache
from warmline_cli.simulator.reading.openrouter import opening_hash

NAMES = ("Anthropic", "Google", "Amazon Bedrock", "Azure")
STICKY_SECONDS = 600
MAX_PIN_LENGTH = 256
MAX_SESSIONS = 100_000


@dataclass(frozen=True, slots=True)
class Backend:
    name: str
    cache: Cache = field(default_factory=Cache)


@dataclass(frozen=True, slots=True)
class Session:
    """What OpenRouter sticks by. A named one sticks at once, any other only after using the cache."""

    key: tuple[str, str, str]
    named: bool


class Backends:
    def __init__(self, count: int) -> None:
        self._all = [Backend(NAMES[i] if i < len(NAMES) else f"Host {i + 1}") for i in range(count)]
        self._rotation = cycle(self._all)
        self._sticky: LRUCache[tuple[str, str, str], tuple[Backend, float]] = LRUCache(MAX_SESSIONS)

    def for_relay(self, body: Json) -> Backend:
        pin = _checked("metadata.user_id", (body.get("metadata") or {}).get("user_id"))
        if pin := pin or body.get("prompt_cache_key"):
            return self._all[xxh3_64_intdigest(dumps(pin)) % len(self._all)]
        return next(self._rotation)

    def for_openrouter(
        self, body: Json, headers: Mapping[str, str], account: str, now: float
    ) -> tuple[Backend, Session | None]:
        if order := (body.get("provider") or {}).get("order"):
            preferred = (b for name in order for b in self._all if _slug(b.name) == _slug(name))
            return next(preferred, None) or next(self._rotation), None
        name = _checked("session_id", body.get("session_id") or headers.get("x-session-id"))
        key = (account, body["model"], name or body.get("prompt_cache_key") or opening_hash(body))
        last = self._sticky.get(key)
        backend = last[0] if last and now - last[1] < STICKY_SECONDS else next(self._rotation)
        return backend, Session(key, bool(name))

    def stick(self, session: Session, backend: Backend, now: float) -> None:
        self._sticky[session.key] = (backend, now)


def _checked(name: str, pin: str | None) -> str | None:
    if pin and len(pin) > MAX_PIN_LENGTH:
        raise InvalidRequest(f"{name}: at most {MAX_PIN_LENGTH} characters")
    return pin


def _slug(name: str) -> str:
    return name.lower().replace(" ", "-")
