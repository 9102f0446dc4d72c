"""`[[upstreams]]`: where requests go."""

from typing import Literal

from pydantic import SecretStr

from warmline.settings.base import Section

ModeName = Literal["anthropic-bp", "or-blocks", "oai-passthrough"]


class Upstream(Section):
    url: str
    name: str = ""
    mode: ModeName | None = None
    api_key: SecretStr | None = None
