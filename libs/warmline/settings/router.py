"""`[router]`: limits and timeouts of the front door."""

from pydantic import NonNegativeFloat

from warmline.settings.base import Section


class RouterSettings(Section):
    daily_budget_usd: NonNegativeFloat = 5.0  # A tenant's allowance for pings and idle summaries.
