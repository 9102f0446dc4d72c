"""OpenRouter has many backends for a model, and forgets which one had a session after ten idle minutes."""

from collections.abc import Mapping

from warmline.dialects import Prompt
from warmline.models.profiles import ModelProfile, profile_for
from warmline.providers.base import Pin, Provider
from warmline.v1.common_pb2 import Route


class OpenRouter(Provider):
    def profile(self, model: str) -> ModelProfile:
        """Its names start with their maker, and a maker that we do not know caches by itself."""
        return profile_for(model) if "/" in model.removeprefix("@preset/") else super().profile(model)

    def holds_for_an_hour(self, *, knows_backend: bool) -> bool:
        return knows_backend

    def pinned(
        self, route: Route, prompt: Prompt, headers: Mapping[str, str], pin: Pin
    ) -> tuple[Prompt, dict[str, str], str]:
        if pin.backend and isinstance(own := prompt.fields.get("provider") or {}, dict):
            preferred = {"order": [pin.backend], "allow_fallbacks": True} | own
            prompt = prompt.with_(fields=prompt.fields | {"provider": preferred})
        return super().pinned(route, prompt, headers, pin)


PROVIDER = OpenRouter
