"""`[[upstreams]]`: where requests go."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from warmline.settings.base import AnyCase, Section

ModeName = Annotated[Literal["anthropic-bp", "or-blocks", "oai-passthrough"], AnyCase]


class Upstream(Section):
    """Settings that are `None` follow what is known about the host."""

    url: str
    name: str = ""  # Unset: the host and port.
    mode: ModeName | None = None
    models: tuple[str, ...] = ()  # Wildcards work. Empty: every model that no other upstream names.
    aliases: dict[str, str] = Field(default_factory=dict)  # From this host's names to well-known ones.
    api_key: SecretStr | None = None
    api_key_env: str = ""  # The environment variable that holds the key.
    pin: str = Field(default="", max_length=256)
    max_ttl: Annotated[Literal["none", "5m", "1h"], AnyCase] = "1h"
    system_messages: bool | None = None
    openai_cache_fields: bool | None = None
    cache_salt: bool | None = None  # Unset: on for a self-hosted server behind a gateway that needs keys.
    self_hosted: bool | None = None

    @field_validator("url")
    @classmethod
    def _is_a_web_address(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("an address that starts with http:// or https:// is required")
        if "@" in parts.netloc:
            raise ValueError("a key belongs in api_key, not in the address")
        return parts.geturl()
