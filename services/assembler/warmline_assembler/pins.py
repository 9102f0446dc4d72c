"""Keeps a conversation on one backend. Each mode has its own field, and they are never mixed."""

from collections.abc import Mapping

from warmline.jsonio import Json
from warmline.v1.common_pb2 import MODE_ANTHROPIC_BP, MODE_OR_BLOCKS, Mode, Route


def pinned(
    fields: Json,
    headers: Mapping[str, str],
    route: Route,
    mode: Mode.ValueType,
    *,
    tenant_pin: str,
    session_pin: str,
) -> tuple[Json, str]:
    """The fields with a pin, and the pin in force. The client's own wins, and then the configured one."""
    if route.cache_salt:
        fields = fields | {"cache_salt": tenant_pin + str(fields.get("cache_salt") or "")}
    if mode == MODE_ANTHROPIC_BP:
        metadata = fields.get("metadata") or {}
        if not isinstance(metadata, dict):
            return fields, ""
        if own := metadata.get("user_id"):
            return fields, str(own)
        pin = route.pin or tenant_pin
        return fields | {"metadata": metadata | {"user_id": pin}}, pin
    own = fields.get("prompt_cache_key")
    if mode == MODE_OR_BLOCKS:
        own = fields.get("session_id") or headers.get("x-session-id") or own
    if own or not (mode == MODE_OR_BLOCKS or route.openai_cache_fields):
        return fields, str(own or "")
    pin = route.pin or session_pin
    return fields | {"session_id" if mode == MODE_OR_BLOCKS else "prompt_cache_key": pin}, pin


def can_prefer_provider(fields: Json, served_by: str) -> bool:
    """OpenRouter forgets a session after ten idle minutes, so an hour's entry needs its provider named."""
    preferences = fields.get("provider") or {}
    return isinstance(preferences, dict) and bool(served_by or preferences.get("order"))


def with_provider_preferred(fields: Json, served_by: str) -> Json:
    return fields | {
        "provider": {"order": [served_by], "allow_fallbacks": True} | (fields.get("provider") or {})
    }
