"""Carries a router's switches to the services, so that apart they behave as they do in one process."""

from functools import lru_cache

from warmline.settings import Settings
from warmline.v1.common_pb2 import Policy


def policy_of(settings: Settings) -> Policy:
    """Only what the router was told: where it is silent, a service keeps its own setting."""
    given = settings.model_fields_set & set(Policy.DESCRIPTOR.fields_by_name)
    return Policy(**{name: getattr(settings, name) for name in given})


class Policies:
    def __init__(self, settings: Settings) -> None:
        @lru_cache(maxsize=64)
        def under(policy: bytes) -> Settings:
            given = Policy.FromString(policy).ListFields()
            return settings.model_copy(update={field.name: value for field, value in given})

        self._under = under

    def settings_under(self, policy: Policy) -> Settings:
        return self._under(policy.SerializeToString())
