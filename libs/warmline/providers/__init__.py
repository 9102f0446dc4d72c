"""Who answers: addresses, sign-in, cache rules and pins. Nothing outside tells them apart by name.

To add a provider, give it a row in `providers.toml`, and a module here if facts are not enough.
"""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.resources import files

import msgspec

from warmline.dialects import DIALECTS, Dialect, dialect_of, translates
from warmline.dialects.chat import CHAT
from warmline.dialects.messages import MESSAGES
from warmline.providers.base import Call, Facts, Pin, Provider
from warmline.providers.refusals import Refusal
from warmline.v1.common_pb2 import Mode, Route

__all__ = ["MODES", "PROVIDERS", "Call", "Facts", "Pin", "Provider", "Refusal"]

_DATA = tomllib.loads(files(__package__).joinpath("providers.toml").read_text("utf-8"))
_BY_NAME = {dialect.name: dialect for dialect in DIALECTS}

PROVIDERS: tuple[str, ...] = tuple(_DATA["providers"])
MODES = {name: Mode.Value(f"MODE_{name.upper().replace('-', '_')}") for name in _DATA["modes"]}
_MODE_NAMES = {number: name for name, number in MODES.items()}


def provider_named(name: str, mode: str = "") -> Provider:
    """An empty or unknown name is a relay's."""
    return _provider(name if name in PROVIDERS else "", mode)


def provider_for(route: Route) -> Provider:
    return provider_named(route.provider, mode_name(route))


def provider_at(hostname: str) -> str:
    rows = _DATA["providers"].items()
    return next(
        (name for name, row in rows for host in row.get("hosts", ()) if fnmatchcase(hostname, host)), ""
    )


def mode_name(route: Route) -> str:
    return _MODE_NAMES.get(route.mode) or dialect_of(route.dialect).usual_mode


def only_dialect(facts: Facts, path: str) -> Dialect | None:
    """The one dialect that an upstream speaks, if its provider or the path of its address says so."""
    return MESSAGES if path.endswith((MESSAGES.endpoint, "/anthropic")) else _BY_NAME.get(facts.speaks_only)


def mode_and_dialect(
    chosen: str, only: Dialect | None, client: Dialect | None, *, may_be_claude: bool
) -> tuple[str, Dialect]:
    """How to speak to an upstream for a client. One without a dialect takes the upstream's own."""
    mode, client = chosen or (only or client or MESSAGES).usual_mode, client or CHAT
    spoken = [_BY_NAME[name] for name in provider_named("", mode).facts.dialects]
    if client in spoken:
        return mode, client
    if translates(client, spoken[0]) and (only or may_be_claude):  # Relays serve other models as they are.
        return mode, spoken[0]
    return client.usual_mode, client


@cache
def _provider(name: str, mode: str) -> Provider:
    row = dict(_DATA["providers"].get(name, {}))
    in_mode = row.pop("in_mode", {}).get(mode, {})
    facts = msgspec.convert(_DATA["modes"].get(mode, {}) | row | in_mode, Facts)
    kind: type[Provider] = import_module(f"{__name__}.{facts.module}").PROVIDER if facts.module else Provider
    return kind(facts)
