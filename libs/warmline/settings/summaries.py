"""`[summaries]` and `[daily]`: BP3 and BP2."""

from pydantic import PositiveInt

from warmline.settings.base import Section


class SummarySettings(Section):
    threshold_tokens: PositiveInt = 80_000


class DailySettings(Section):
    schedule: str = "0 4 * * *"
