"""`[answers]`: the result cache and the semantic cache."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from warmline.errors import InvalidRequest
from warmline.settings.base import Section

Profile = Literal["exact", "faq", "code", "creative"]
PROFILES: tuple[Profile, ...] = ("exact", "faq", "code", "creative")
SEMANTIC_PROFILES = ("faq", "code")
MOST_TAGS = 16


def profile_named(name: str) -> Profile:
    for profile in PROFILES:
        if profile == name.strip().lower():
            return profile
    raise InvalidRequest(f"answers: the profile must be one of {', '.join(PROFILES)}")


class TenantAnswers(Section):
    """Stored answers for requests that do not ask: those at temperature 0, and all on the named routes."""

    profile: Annotated[Profile, BeforeValidator(lambda name: str(name).strip().lower())] = "exact"
    routes: tuple[str, ...] = ()  # Upstream or model names.


class Lifetimes(Section):
    exact: PositiveFloat = 86_400
    faq: PositiveFloat = 7 * 86_400
    code: PositiveFloat = 3600


class AnswerSettings(Section):
    tenants: dict[str, TenantAnswers] = Field(default={})  # By name; "*" stands for all others.
    ttl_seconds: Lifetimes = Lifetimes()

    max_answer_bytes: PositiveInt = 1 << 20
    max_tenant_bytes: PositiveInt = 512 << 20
    max_total_bytes: PositiveInt = 2 << 30

    lease_seconds: PositiveFloat = 10  # How long a leader that died keeps others waiting.
    wait_seconds: Annotated[float, Field(gt=0, le=540)] = 300  # Must end before Lookup's deadline.

    embedding_model: str = "Xenova/all-MiniLM-L6-v2"  # A Hugging Face name, or a folder.
