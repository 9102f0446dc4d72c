"""The summarizer's own calls to a model."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from warmline.auth import CREDENTIAL_HEADERS, Caller
from warmline.dialects import read_reply, reply_text
from warmline.errors import Forbidden, Misconfigured, Unavailable
from warmline.models.profiles import profile_for
from warmline.prompt.blocks import Prompt
from warmline.runtime import Runtime
from warmline.upstreams.hosts import ENDPOINTS, Hosts, target_for
from warmline.upstreams.overflow import is_overflow
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_MESSAGES, DIALECT_UNSPECIFIED, Purpose, Route
from warmline.v1.summarizer_pb2 import ModelCall

# With the turn's idempotency key, the provider would hand back that turn's reply as the summary.
_ONE_CALL_HEADERS = frozenset({"idempotency-key", "accept", "content-length", "content-encoding", "host"})
_UNUSABLE = {
    "length": "the reply was cut off",
    "refusal": "the model refused",
    "tool_call": "the model called a tool instead",
}


class TooLong(Unavailable):
    pass


@dataclass(frozen=True, repr=False)
class Endpoint:
    route: Route
    headers: Mapping[str, str]

    @staticmethod
    def named_by(caller: Caller, route: Route, headers: Mapping[str, str], hosts: Hosts) -> "Endpoint":
        """The router may name any address. Other callers only an upstream, whose key goes nowhere else."""
        given = {
            name.lower(): value for name, value in headers.items() if name.lower() not in _ONE_CALL_HEADERS
        }
        if caller.is_service:
            return Endpoint(route, {"content-type": "application/json"} | given)
        dialect = route.dialect or DIALECT_MESSAGES
        for host in hosts.reachable(caller.provider_key):
            if host.url(ENDPOINTS[dialect]) in (route.url, route.url.partition("?")[0]):
                key = caller.provider_key or (host.key if caller.may_use_configured_keys else "")
                has_key = not given.keys().isdisjoint(CREDENTIAL_HEADERS)
                return Endpoint(route, target_for(host, "", dialect).headers("" if has_key else key) | given)
        raise Forbidden("route.url: not the address of a configured upstream")

    @staticmethod
    def configured(setting: str, upstream: str, model: str, hosts: Hosts) -> "Endpoint":
        """The upstream of that name, or else the one that serves the model."""
        named = [host for host in hosts.configured if host.name == upstream]
        if not (named if upstream else hosts.configured):
            raise Misconfigured(f"{setting}: it must name one of the configured upstreams")
        dialect = DIALECT_UNSPECIFIED if profile_for(model).family == "claude" else DIALECT_CHAT
        target = target_for(named[0], model, dialect) if named else hosts.pool(model, dialect)[0]
        return Endpoint(target.route, target.headers(target.host.key))


async def ask(
    runtime: Runtime, endpoint: Endpoint, prompt: Prompt, purpose: Purpose.ValueType, calls: list[ModelCall]
) -> str:
    """Return the text of a finished reply, or raise. Either way, what was spent is added to `calls`."""
    reply = await runtime.provider.send(endpoint.route.url, endpoint.headers, prompt.body)
    body = await reply.read()
    if is_overflow(reply.status, body):
        raise TooLong("the upstream found the prompt too long")
    if reply.status != 200:  # Its message is left out: it may quote the conversation.
        raise Unavailable(f"the upstream answered {reply.status}")
    outcome = read_reply(body, prompt.dialect, prompt.dialect)[1]
    calls.append(
        ModelCall(
            id=secrets.token_hex(16),
            upstream=endpoint.route.upstream,
            model=prompt.model,
            usage=outcome.usage,
            purpose=purpose,
        )
    )
    if outcome.stop_reason in _UNUSABLE or not outcome.complete:
        raise Unavailable(_UNUSABLE.get(outcome.stop_reason, "the reply held an error"))
    if not (text := reply_text(body, prompt.dialect).strip()):
        raise Unavailable("the reply was empty")
    return text
