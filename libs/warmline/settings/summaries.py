"""`[summaries]` and `[daily]`: BP3 and BP2."""

from zoneinfo import ZoneInfo

from pydantic import HttpUrl, NonNegativeInt, PositiveInt

from warmline.settings.base import Section, UserPath


class SummarySettings(Section):
    threshold_tokens: PositiveInt = 80_000
    summary_tokens: PositiveInt = 2000  # This and the next: never more than an eighth of the threshold.
    recent_tokens: PositiveInt = 4000
    document_tokens: PositiveInt = 5000  # A user's block of this size is a pasted document.
    document_budget_tokens: NonNegativeInt = 40_000
    model: str = ""  # Unset: the conversation's own, which reads its cache.
    upstream: str = ""  # A configured upstream for `model`. Unset: the conversation's own.
    expiry_days: PositiveInt = 180
    most_per_tenant: PositiveInt = 10_000


class DigestSettings(Section):
    model: str
    upstream: str = ""  # Unset: the configured upstream that serves `model`.
    instruction: str = "Write a short briefing from these sources. Keep names, dates and numbers exact."
    max_tokens: PositiveInt = 4000


class DailySettings(Section):
    schedule: str = "0 0 * * *"
    time_zone: ZoneInfo = ZoneInfo("UTC")
    template: UserPath | None = None
    files: tuple[UserPath, ...] = ()
    urls: tuple[HttpUrl, ...] = ()
    digest: DigestSettings | None = None

    @property
    def has_sources(self) -> bool:
        return bool(self.template or self.files or self.urls)
