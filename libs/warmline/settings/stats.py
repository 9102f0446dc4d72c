"""`[stats]` and `[prices]`."""

from pydantic import NonNegativeFloat, PositiveInt

from warmline.settings.base import Section


class StatsSettings(Section):
    detail_days: PositiveInt = 90
    """How long each call's row is kept. Daily totals stay."""


class PriceOverride(Section):
    """Dollars per million tokens."""

    input: NonNegativeFloat
    """Plain input."""
    output: NonNegativeFloat
    """Output."""
    read: NonNegativeFloat | None = None
    """Unset: a tenth of `input`."""
    write_5m: NonNegativeFloat | None = None
    """Unset: 1.25 times `input`, if the model charges for writes."""
    write_1h: NonNegativeFloat | None = None
    """Likewise, 2 times."""
