"""Checks that cost nothing. Settings that do not load at all have stopped the command before this."""

from collections.abc import AsyncIterator

from warmline.hosts import Host, Hosts, is_private
from warmline.runtime import Runtime
from warmline_cli.doctor.findings import Finding


async def check(runtime: Runtime, hosts: Hosts) -> AsyncIterator[Finding]:
    settings = runtime.settings
    yield Finding("ok", "settings", "valid")
    place = "PostgreSQL" if runtime.database.is_postgres else runtime.database.engine.url.database
    yield Finding("ok", "database", f"{place}; the schema is current and the master key fits")
    if not settings.needs_keys:
        yield Finding("ok", "access", "loopback only")
    elif settings.allow_provider_keys or any(not key.revoked_at for key in await runtime.gate.list_keys()):
        yield Finding("ok", "access", "every call needs a key")
    else:
        yield Finding(
            "fault", "access", "every call needs a key, and none exists: run `warmline keys create`"
        )
    if settings.observe:
        yield Finding("note", "observe", "on, so requests are only measured and nothing is saved")
    if not hosts.configured:
        yield Finding("note", "upstream", "none is set, so only Anthropic's and OpenRouter's keys will work")
    for host in hosts.configured:
        yield _upstream(host)


def _upstream(host: Host) -> Finding:
    key = "a configured key" if host.key else "each caller's own key"
    text = f"{host.name}, in {host.mode or 'the mode that suits each request'}, with {key}"
    if host.url("").startswith("http:") and not is_private(host.hostname):
        return Finding("fault", "upstream", f"{text}. Plain http exposes keys and prompts: use https")
    return Finding("ok", "upstream", text)
