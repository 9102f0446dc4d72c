"""`[stats]` and `[prices]`."""

from pydantic import NonNegativeFloat, PositiveInt

from warmline.settings.base import Section


class StatsSettings(Section):
    detail_days: PositiveInt = 90


class PriceOverride(Section):
    """Dollars per million tokens. Cache prices that are left out follow the model's usual multiples."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    read: NonNegativeFloat | None = None
    write_5m: NonNegativeFloat | None = None
    write_1h: NonNegativeFloat | None = None
