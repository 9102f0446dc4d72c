"""The cheapest request that reads a cached prefix, and so renews it."""

from warmline.jsonio import Json
from warmline.models.prices import written_tokens
from warmline.models.profiles import ModelProfile
from warmline.prompt.blocks import Prompt
from warmline.v1.common_pb2 import DIALECT_MESSAGES, Usage

_SHORTEST_REASONING_REPLY = 16


def ping_bodies(sent: Prompt, blocks: int, profile: ModelProfile) -> list[bytes]:
    """Cheapest first, since a relay may refuse that. Empty if every ping would be a whole answer."""
    prefix = sent.first(blocks)
    fields = {
        name: value for name, value in sent.fields.items() if name not in ("stream", "stream_options", "n")
    }
    if blocks < len(sent.blocks) or sent.blocks[-1].marker:  # Otherwise it is the marker to renew.
        fields.pop("cache_control", None)
    messages = prefix.messages
    if not messages or messages[-1].get("role") == "assistant":
        messages = [*messages, {"role": "user", "content": "."}]
    limits = _messages_limits(fields) if sent.dialect == DIALECT_MESSAGES else _chat_limits(fields, profile)
    return [prefix.with_(fields=fields | limit, messages=messages).body for limit in limits]


def has_hit(usage: Usage, prefix_tokens: int) -> bool:
    return usage.read_tokens > max(prefix_tokens / 2, 4 * written_tokens(usage))


def _messages_limits(fields: Json) -> list[Json]:
    match fields:
        case {
            "thinking": {"type": "enabled"}
        }:  # The limit must exceed the budget, which is in the cache key.
            return []
        case {"output_config": {"format": dict()}} | {"tool_choice": {"type": "any" | "tool"}}:
            return [{"max_tokens": 1}]
    return [{"max_tokens": 0}, {"max_tokens": 1}]


def _chat_limits(fields: Json, profile: ModelProfile) -> list[Json]:
    thinks = fields.get("reasoning") or fields.get("reasoning_effort") or fields.get("thinking")
    if thinks and profile.takes_markers and not profile.adaptive_thinking:
        return []  # The host derives a thinking budget from the limit.
    is_modern = "max_completion_tokens" in fields or (
        profile.family == "openai" and "max_tokens" not in fields
    )
    name = "max_completion_tokens" if is_modern else "max_tokens"
    return [{name: 1}, {name: _SHORTEST_REASONING_REPLY}]
